"""The `ray-caption` program: messages to standard error, and errors to exit statuses."""

import io
import logging
import os
import signal
import sys
from typing import NoReturn

from ray_caption.cli.commands import app
from ray_caption.cli.results import printable
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import console, log


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        console.print(label + printable(record.getMessage()), emoji=False)


def main() -> None:
    # Our messages get a descriptor of their own, so that Ray's native code can be sent to the log file.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal must not fail a finished job.
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="ray-caption")
    except RayCaptionError as error:
        _fail(str(error), error.exit_status)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except ConnectionError as error:
        _fail(f"{error}. Run the same command again when it is back.", TemporaryError.exit_status)
    except OSError as error:
        is_mistake = isinstance(
            error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError | FileExistsError
        )
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        _fail(f"{message}.", (InputError if is_mistake else RayCaptionError).exit_status)


def _fail(message: str, exit_status: int) -> NoReturn:
    if log.isEnabledFor(logging.DEBUG):
        console.print_exception()
    log.error("%s", message)
    sys.exit(exit_status)
