"""Local disks and mounts as a FileSystem."""

import os
import secrets
import shutil
import stat as modes
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from ray_caption.storage.filesystem import FileInfo, FileTooLargeError, OnUnreadable

UNFINISHED_SUFFIX = ".ray-caption-tmp"
_STAMP_BITS = 2**63 - 1


def _facts(status: os.stat_result) -> tuple[int, str, int]:
    # The device is no part of the stamp, as its number can change with each mount.
    size, stamp = status.st_size, (status.st_ino * 1_000_000_007 + status.st_ctime_ns) & _STAMP_BITS
    return size, f"{size}-{status.st_mtime_ns}", stamp


def _info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, *_facts(status))


def stat_many(paths: Iterable[str]) -> list[int | str | None]:
    """The size, version and stamp of each in turn. They are None for a path that is relative, or no file in reach.

    A rerun asks for millions, and an object for each would cost as much as the system call.
    """
    found: list[int | str | None] = []
    for path in paths:
        try:
            is_file = path[0] == "/" and modes.S_ISREG((status := os.stat(path)).st_mode)
        except (OSError, ValueError):
            is_file = False
        found += _facts(status) if is_file else (None, None, None)
    return found


def stat(path: str) -> FileInfo | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _info(path, status) if modes.S_ISREG(status.st_mode) else None


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def read(path: str, limit: int | None) -> tuple[bytes, FileInfo]:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not modes.S_ISREG(status.st_mode):
            raise FileNotFoundError(f"{path} is not a regular file")
        info = _info(path, status)
        if limit is not None and info.size > limit:
            raise FileTooLargeError(info, limit)
        return file.read(), info


def read_range(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


def open_read(path: str) -> BinaryIO:
    return open(path, "rb")


def publish(path: str, source: BinaryIO) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # Parquet readers pass over names that start with a dot.
    unfinished = os.path.join(folder, f".{secrets.token_hex(8)}{UNFINISHED_SUFFIX}")
    try:
        with open(unfinished, "wb") as file:
            _inherit_access(file.fileno(), path)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    except OSError as error:  # It would name the temporary file, or for a full disk no file at all.
        raise OSError(error.errno, error.strerror or str(error), path) from None
    finally:
        delete(unfinished)


def _inherit_access(descriptor: int, path: str) -> None:
    """Give a new file the owner, group and mode of the one that it will replace, before it has any content."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return
    # Only root may give a file away, and some mounts have neither owners nor modes.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, modes.S_IMODE(old.st_mode))


def move(path: str, new_path: str) -> None:
    os.makedirs(os.path.dirname(new_path), exist_ok=True)
    os.replace(path, new_path)


def list_names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: str, on_unreadable: OnUnreadable, depth: int | None) -> Iterator[FileInfo]:
    visited: set[tuple[int, int]] = set()
    # Linked folders wait until the real ones are done, so that a photo with two paths gets its real one.
    folders = [folder]
    linked: list[str] = []
    while folders or linked:
        current = folders.pop() if folders else linked.pop(0)
        try:
            status = os.stat(current)
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            names = sorted(os.listdir(current))
        except OSError as error:
            on_unreadable(current, error)
            continue
        children: list[str] = []
        descend = depth is None or current.rstrip("/").count("/") - folder.rstrip("/").count("/") < depth
        for name in names:
            path = os.path.join(current, name)
            try:
                status = os.stat(path)
            except OSError as error:
                on_unreadable(path, error)
                continue
            if modes.S_ISREG(status.st_mode):
                yield _info(path, status)
            elif modes.S_ISDIR(status.st_mode) and descend:
                (linked if os.path.islink(path) else children).append(path)
        folders.extend(reversed(children))


def delete(path: str) -> None:
    with suppress(FileNotFoundError):
        os.remove(path)


def delete_folder(folder: str) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
