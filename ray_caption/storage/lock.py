"""One job a folder. A living job keeps others out; a killed one blocks nobody."""

import itertools
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ray_caption.errors import InputError, RayCaptionError, refuse_windows
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.filesystem import MissingBucketError

if sys.platform != "win32":  # There, `refuse_windows` has its say first.
    import fcntl

LOCK_NAME = "_lock"
_RENEW_SECONDS = 3.0
_EXPIRY_SECONDS = 20.0
_RETRY_SECONDS, _TRIES, _TRIES_FOR_A_BRIEF_HOLDER = 0.05, 5, 1200


class InUseError(InputError):
    """Another job has the lock."""


@contextmanager
def hold(folder: str, briefly: bool = False) -> Iterator[Callable[[], None]]:
    """Lock a folder. Yields a check to call before each write, which raises if the lock has been lost.

    A job that finds the folder held `briefly` waits for it. In a store, it waits a few seconds for any holder.
    """
    refuse_windows()
    files.resolve_writable(folder)
    with _hold_lease(folder) if files.is_remote(folder) else _hold_flock(folder, briefly) as confirm:
        files.delete_unfinished(folder)
        yield confirm


def is_held(folder: str) -> bool:
    refuse_windows()
    path = files.join(folder, LOCK_NAME)
    if files.is_remote(folder):
        lease, _ = _read_lease(path)
        return lease is not None and time.time() - lease["renewed"] < _EXPIRY_SECONDS
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _in_use(folder: str) -> InputError:
    return InUseError(f"Another job is writing to {folder}. Wait for it, or use another folder.")


@contextmanager
def _hold_flock(folder: str, briefly: bool) -> Iterator[Callable[[], None]]:
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"{folder} is a file, and a folder is needed.")
    os.makedirs(folder, exist_ok=True)
    with open(files.join(folder, LOCK_NAME), "ab") as file:
        for tries in itertools.count(1):
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            # Always a few, because `is_held` takes the lock for an instant.
            if tries >= (_TRIES_FOR_A_BRIEF_HOLDER if os.fstat(file.fileno()).st_size else _TRIES):
                raise _in_use(folder)
            time.sleep(_RETRY_SECONDS)
        if os.fstat(file.fileno()).st_size != briefly:
            file.truncate(int(briefly))  # One byte marks a brief holder.
        yield lambda: None  # The kernel keeps the lock for as long as this process lives.


def _read_lease(path: str) -> tuple[dict[str, float] | None, str | None]:
    try:
        data, info = files.read(path)
    except FileNotFoundError:
        return None, None
    try:
        lease = json.loads(data)
        return {"owner": lease["owner"], "renewed": float(lease["renewed"])}, info.version
    except (ValueError, KeyError, TypeError):  # No job of ours holds it, so it is taken over like an expired one.
        return None, info.version


class _Lease:
    """A lock in an object store. Its holder keeps rewriting one object, on condition that nobody else has."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, files.join(folder, LOCK_NAME)
        self._owner = secrets.randbits(48)
        self._version: str | None = None
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        _, self._version = _read_lease(self._path)
        if self._version:
            # Watching for a renewal needs no agreement between clocks.
            log.info("%s has a lock; checking for up to %.0f s whether its job lives", self._folder, _EXPIRY_SECONDS)
            deadline = time.monotonic() + _EXPIRY_SECONDS
            while self._version and time.monotonic() < deadline:
                time.sleep(_RENEW_SECONDS / 6)
                _, version = _read_lease(self._path)
                if version not in (None, self._version):
                    raise _in_use(self._folder)
                self._version = version
        if not self._write():
            raise _in_use(self._folder)
        try:
            self.confirm()  # A store that cannot renew a lease is found out before any work.
        except InputError:
            files.delete(self._path)
            raise

    def _write(self) -> bool:
        """False if the lease is another job's."""
        lease = {"owner": self._owner, "host": socket.gethostname(), "pid": os.getpid(), "renewed": time.time()}
        with self._mutex:
            try:
                store = files.object_store(self._path)
                self._version = store.write_if_unchanged(self._path, json.dumps(lease).encode(), self._version)
            except MissingBucketError:
                raise
            except (FileExistsError, FileNotFoundError):
                stored, version = _read_lease(self._path)
                if version and version == self._version:
                    raise InputError(
                        f"The store of {self._folder} refuses a write with If-Match although the object is unchanged, "
                        "so the folder cannot be locked. Write to another store, or to a shared mount."
                    ) from None
                # When only the reply to our last write was lost, the lease is still ours.
                if stored is None or stored["owner"] != self._owner:
                    return False
                self._version = version
        return True

    def confirm(self) -> None:
        if not self._write():
            raise RayCaptionError(f"Another job took over {self._folder} while this one was cut off, so it stopped.")

    def renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(_RENEW_SECONDS):
            with suppress(OSError, InputError):  # An outage is for `confirm` to report.
                self._write()

    def release(self) -> None:
        with suppress(OSError, InputError):  # A lease left behind expires.
            if self._write():
                files.delete(self._path)


@contextmanager
def _hold_lease(folder: str) -> Iterator[Callable[[], None]]:
    lease, stop = _Lease(folder), threading.Event()
    lease.acquire()
    threading.Thread(target=lease.renew_until, args=(stop,), daemon=True).start()
    try:
        yield lease.confirm
    finally:
        stop.set()
        lease.release()
