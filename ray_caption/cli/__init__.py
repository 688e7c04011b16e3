"""The `ray-caption` program: messages to standard error, and errors to exit statuses."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from typing import NoReturn

import typer

from ray_caption.cli.commands import app
from ray_caption.cli.messages import Messages, as_our_error
from ray_caption.distributed.cluster.scope import exit_on_sigterm, terminated
from ray_caption.errors import RayCaptionError, refuse_windows
from ray_caption.progress import console, log


def main() -> None:
    # The libraries that a command imports live to its end. Searching them for garbage slows its start and its exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Our messages get a descriptor of their own, so that Ray's native code can be sent to the log file.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal must not fail a finished job.
    log.handlers, log.propagate = [Messages(_flags_of(sys.argv[1:2]))], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, exit_on_sigterm)
    try:
        refuse_windows()
        _run()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (RayCaptionError, OSError) as error:
        _fail(as_our_error(error))


def _run() -> None:
    """After SIGTERM the status is 143, whatever Ray makes of the signal. While Ray starts, it exits with 15."""
    try:
        app(prog_name="ray-caption")
    except BaseException as error:
        if terminated.is_set() or (isinstance(error, SystemExit) and error.code == signal.SIGTERM):
            sys.exit(128 + signal.SIGTERM)
        raise


def _flags_of(arguments: list[str]) -> set[str]:
    """Those of the command that the first argument names, and of the commands under it."""
    commands = getattr(typer.main.get_command(app), "commands", {})
    named = [commands[name] for name in arguments if name in commands]
    nested = [inner for command in named for inner in getattr(command, "commands", {}).values()]
    return {flag for command in named + nested for parameter in command.params for flag in parameter.opts}


def _fail(error: RayCaptionError) -> NoReturn:
    if log.isEnabledFor(logging.DEBUG):
        console().print_exception()
    log.error("%s", error)
    sys.exit(error.exit_status)
