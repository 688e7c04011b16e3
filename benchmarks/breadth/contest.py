"""What a case is, and how a contender is timed: as a whole process, start-up included."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

_REPOSITORY = Path(__file__).resolve().parents[2]
_NO_CALLS_HOME = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
_DUCKDB = (
    "import duckdb, sys; duckdb.connect(config={'autoinstall_known_extensions': False}).execute(sys.argv[1]).fetchall()"
)


class Usage(NamedTuple):
    """Of one run. A contender that times itself may give only the seconds."""

    seconds: float
    cpu_seconds: float | None = None
    """With those of the children that the process waited for, which leaves out Ray's workers."""
    megabytes: float | None = None
    """The peak of the process alone."""


Contender = Callable[[], Usage]


class Contest(NamedTuple):
    ours: Contender
    peers: Mapping[str, Contender]
    """Each gets a row of the table, under its name."""
    check: Callable[[], None]
    """Called after the last round. It asserts that the contenders did the whole work."""


class Case(NamedTuple):
    name: str
    """On the command line."""
    feature: str
    """In the table."""
    sizes: Sequence[int]
    unit: str
    set_up: Callable[[Path, int], AbstractContextManager[Contest]]
    """Makes an input of that size in an empty folder. This is not timed."""


def program(folder: Path, *command: object, clears: Sequence[str] = ()) -> Contender:
    """Runs in `folder`. What matches the globs in `clears` is deleted first, so that each round has the same work."""

    def run() -> Usage:
        for path in [path for glob in clears for path in folder.glob(glob)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return _measured(list(map(str, command)), folder)

    return run


def ours(folder: Path, *arguments: object, clears: Sequence[str] = ()) -> Contender:
    return program(folder, sys.executable, "-m", "ray_caption", *arguments, clears=clears)


def python(folder: Path, script: str, *arguments: object, clears: Sequence[str] = ()) -> Contender:
    return program(folder, sys.executable, "-c", script, *arguments, clears=clears)


def duckdb(folder: Path, sql: str, clears: Sequence[str] = ()) -> Contender:
    return python(folder, _DUCKDB, sql, clears=clears)


def polars(folder: Path, script: str, clears: Sequence[str] = ()) -> Contender:
    return python(folder, f"import polars as pl\n{script}", clears=clears)


def _measured(command: list[str], folder: Path) -> Usage:
    paths = os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | _NO_CALLS_HOME | {"PYTHONPATH": paths}
    peaks, ended = [0.0], threading.Event()

    def watch_memory() -> None:
        """The kernel's own figure for a child would begin at this process's peak."""
        while not ended.wait(0.02):
            with suppress(OSError):
                if mark := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peaks.append(int(mark[1]) * 1024 / 1e6)

    with tempfile.TemporaryFile("w+") as messages:
        started = time.monotonic()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=messages, stderr=messages) as process:
            threading.Thread(target=watch_memory, daemon=True).start()
            _, status, used = os.wait4(process.pid, 0)
            seconds = time.monotonic() - started
            ended.set()
        if status:
            messages.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{messages.read()[-2000:]}")
    return Usage(seconds, used.ru_utime + used.ru_stime, peaks[-1])
