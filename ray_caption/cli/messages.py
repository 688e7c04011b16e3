"""Messages out, on standard error, and errors in a JSON report.

The library writes a setting as Python would, in backticks: `overwrite=True`. Here it becomes what the user would type.
"""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ray_caption.cli.results import printable, show
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import console

_SETTING = re.compile(r"`([a-z_]+)(?:=([^`\s]+))?`")


class Messages(logging.Handler):
    def __init__(self, flags: Collection[str]) -> None:
        """`flags` are those of the command that is running."""
        super().__init__()
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        console().print(label + printable(as_typed(record.getMessage(), self._flags)), emoji=False)


def as_our_error(error: RayCaptionError | OSError) -> RayCaptionError:
    """Storage raises Python's own errors. This gives them a sentence and an exit status."""
    if isinstance(error, RayCaptionError):
        return error
    if isinstance(error, ConnectionError):
        return TemporaryError(f"{error}. Run the same command again when it is back.")
    mistakes = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError | FileExistsError
    message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return (InputError if isinstance(error, mistakes) else RayCaptionError)(f"{message}.")


@contextmanager
def json_report(asked: bool) -> Iterator[dict[str, Any]]:
    """Yields a report to fill in. If it was asked for, it is printed with the outcome, also after an error."""
    report: dict[str, Any] = {}
    try:
        yield report
    except (RayCaptionError, OSError) as error:
        if asked:
            ours = as_our_error(error)
            show("json", {"exit_status": ours.exit_status, "error": str(ours), **report})
        raise
    if asked:
        show("json", {"exit_status": 0, "error": None, **report})


def as_typed(message: str, flags: Collection[str]) -> str:
    """Spell each setting as its flag, else with --set, else as a job file has it."""

    def spell(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = "--" + name.replace("_", "-")
        if flag in flags:
            return flag if value in (None, "True") else f"{flag} {value}"
        if value is None:
            return match[0]
        # Commands that take --config read one section, so their --set needs no section name.
        return f"--set {name}={value.lower()}" if "--config" in flags else f"`{name}: {value.lower()}`"

    return _SETTING.sub(spell, message)
