"""The errors that users are meant to read. Each names the thing, the cause and the way on."""

import sys


class RayCaptionError(Exception):
    """The work failed. The base of every error that this package raises on purpose."""

    exit_status = 1


class InputError(RayCaptionError):
    """A setting, path or file is wrong; running again will not help."""

    exit_status = 2


class TemporaryError(RayCaptionError):
    """Some work is left for a reason that may pass; run again."""

    exit_status = 75


class DamagedFileError(InputError):
    """A file is cut short, or its bytes have changed."""


def refuse_windows() -> None:
    """Locks, signals and the decoding process all need POSIX."""
    if sys.platform == "win32":
        raise InputError("ray-caption runs on Linux and macOS. On Windows, install it inside WSL 2.")
