"""What a kind of storage must be able to do. Each kind is a module with these functions, listed in `files`.

Failures are the built-in errors: FileNotFoundError, PermissionError, and ConnectionError for those that may pass.
"""

import errno
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

_BUFFER_BYTES = 1 << 20


class FileInfo(NamedTuple):
    path: str
    size: int
    version: str
    """The ETag, or size and modification time: it differs once the content has changed."""
    stamp: int | None = None
    """Of a local file. It differs once the file was replaced or changed in any way, even with its time set back."""


class FileTooLargeError(OSError):
    """The file is over the reader's limit, and was not read."""

    def __init__(self, info: FileInfo, limit: int) -> None:
        super().__init__(f"the file has {info.size:,} bytes; the limit is {limit:,}")
        self.info = info


class NoCredentialsError(PermissionError):
    """A fault of the machine that asks, which says nothing about the file."""


class MissingBucketError(FileNotFoundError):
    """Unlike a missing key, this never means "not written yet"."""


OnUnreadable = Callable[[str, OSError], None]


class Readable(Protocol):
    """The functions of the same names in `files` say what each operation does."""

    def stat(self, path: str) -> FileInfo | None: ...
    def is_folder(self, path: str) -> bool: ...
    def read(self, path: str, limit: int | None) -> tuple[bytes, FileInfo]: ...
    def read_range(self, path: str, offset: int, size: int) -> bytes: ...
    def open_read(self, path: str) -> BinaryIO: ...
    def list_names(self, folder: str) -> list[str]: ...
    def walk(self, folder: str, on_unreadable: OnUnreadable, depth: int | None) -> Iterator[FileInfo]: ...


class FileSystem(Readable, Protocol):
    """Storage that can hold outputs and work folders."""

    def delete(self, path: str) -> None: ...
    def delete_folder(self, folder: str) -> None: ...

    def move(self, path: str, new_path: str) -> None: ...

    def publish(self, path: str, source: BinaryIO) -> None:
        """Write a file that appears whole or not at all."""


class ReadableStore(Readable, Protocol):
    """Storage that every node reaches by the same path."""

    def walk_side_by_side(self, folder: str, depth: int | None) -> Iterator[FileInfo]:
        """What `walk` finds, from many requests at once, and so in another order."""


class ObjectStore(ReadableStore, FileSystem, Protocol):
    """A store that is written to as well. It has no locks, so a lease is built on this write."""

    def write_if_unchanged(self, path: str, data: bytes, version: str | None) -> str:
        """Write only over `version` (None: over nothing), or raise FileExistsError. Returns the new version."""


ReadRange = Callable[[int, int], bytes]
"""Takes an offset and a size."""


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, read_range: ReadRange) -> None:
        self._size, self._read_range, self._position = size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "The position is before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._size - self._position))
        data = self._read_range(self._position, size) if size else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_ranged(size: int, read_range: ReadRange) -> BinaryIO:
    return io.BufferedReader(_RangeReader(size, read_range), _BUFFER_BYTES)
