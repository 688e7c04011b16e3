"""Operations on paths, which are plain strings made absolute by `resolve`. A path's scheme picks its file system."""

import functools
import io
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from ray_caption.errors import InputError
from ray_caption.storage import local
from ray_caption.storage.filesystem import FileInfo, FileSystem, ObjectStore, OnUnreadable, Readable, ReadableStore

PathLike = str | os.PathLike[str]

join = posixpath.join
name = posixpath.basename
parent = posixpath.dirname

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")


def _s3() -> ObjectStore:
    from ray_caption.storage import s3  # boto3 is slow to import.

    return s3


def _fsspec() -> ReadableStore:
    from ray_caption.storage import fsspec_stores

    return fsspec_stores


_OBJECT_STORES: dict[str, Callable[[], ObjectStore]] = {"s3": _s3}
_STORES: dict[str, Callable[[], ReadableStore]] = {**_OBJECT_STORES, "gs": _fsspec, "az": _fsspec}
"""By scheme. A new kind of storage needs its module and an entry here, or above if it can be written to."""


def split_scheme(path: str) -> tuple[str, str]:
    """("s3", "bucket/key") for `s3://bucket/key`. A local path has an empty scheme."""
    match = _SCHEME.match(path)
    return (match[1], path[match.end() :]) if match else ("", path)


def is_remote(path: str) -> bool:
    """Whether the path is in an object store."""
    return not path.startswith("/") and split_scheme(path)[0] in _STORES


def object_store(path: str) -> ObjectStore:
    _check_writable(path)
    return _OBJECT_STORES[split_scheme(path)[0]]()


def _system(path: str) -> Readable:
    return _STORES[split_scheme(path)[0]]() if is_remote(path) else local


def _writable(path: str) -> FileSystem:
    return object_store(path) if is_remote(path) else local


def _check_writable(path: str) -> None:
    scheme, _ = split_scheme(path)
    if scheme and scheme not in _OBJECT_STORES:
        raise InputError(f"Nothing can be written to {scheme}://. Use s3://, a local folder or a mounted file system.")


def normalise(path: str) -> str:
    """The path without `.` and `..`, which an object store would take for parts of a key."""
    scheme, rest = split_scheme(path)
    return f"{scheme}://{posixpath.normpath(rest)}" if scheme else posixpath.normpath(rest)


def suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def is_under(path: str, folder: str) -> bool:
    """A folder is under itself."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def common_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds them all. Empty if there is none, or only the root."""
    return posixpath.commonprefix([f"{folder}/" for folder in folders]).rpartition("/")[0]


def refuse_other_schemes(path: str) -> None:
    scheme, _ = split_scheme(path)
    if scheme.lower() in ("http", "https"):
        raise InputError("A web address can only be an entry of a list for `caption`. Put it in a .txt or .csv file.")
    if scheme and scheme not in _STORES:
        supported = ", ".join(f"{known}://" for known in _STORES)
        raise InputError(f"{scheme}:// paths are not supported. Use a local path, or one of {supported}.")


def resolve(path: PathLike) -> str:
    """The one spelling of a path. Links to folders are followed; a link to a file keeps its own name."""
    text = os.fspath(path)
    if not text:
        raise InputError("A path is empty.")
    if is_remote(text):
        return text.rstrip("/")
    refuse_other_schemes(text)
    text = os.path.expanduser(text)
    if os.path.isdir(text):
        return os.path.realpath(text)
    folder, last = os.path.split(text.rstrip("/"))
    return os.path.join(os.path.realpath(folder), last)


def follow_link(path: str) -> str:
    """The file that a path leads to. Writing there keeps a link in place."""
    return path if is_remote(path) else os.path.realpath(path)


def resolve_writable(path: PathLike) -> str:
    """`resolve` for an output, a work folder or an export."""
    _check_writable(os.fspath(path))
    return resolve(path)


def resolver() -> Callable[[str], str]:
    """`resolve` for many absolute paths of files: each folder is looked up once."""

    @functools.lru_cache(maxsize=4096)
    def real_folder(folder: str) -> str:
        return folder if is_remote(folder + "/") else os.path.realpath(folder + "/").rstrip("/")

    def resolve_file(path: str) -> str:
        folder, _, last = path.rpartition("/")
        return f"{real_folder(folder)}/{last}"

    return resolve_file


def stat(path: str) -> FileInfo | None:
    """None unless the path is a file."""
    return _system(path).stat(path)


def is_folder(path: str) -> bool:
    return _system(path).is_folder(path)


def read(path: str, limit: int | None = None) -> tuple[bytes, FileInfo]:
    """The content, and the version that it belongs to. A file over `limit` bytes raises FileTooLargeError."""
    return _system(path).read(path, limit)


def read_bytes(path: str) -> bytes:
    return read(path)[0]


def read_range(path: str, offset: int, size: int) -> bytes:
    return _system(path).read_range(path, offset, size)


def open_read(path: str) -> BinaryIO:
    """A seekable file."""
    return _system(path).open_read(path)


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """For a library that opens only local files. A file that is local already is not copied."""
    if not is_remote(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(read_bytes(path))
        copy.flush()
        yield copy.name


def write_bytes(path: str, data: bytes) -> None:
    """Write a file that appears whole or not at all."""
    _writable(path).publish(path, io.BytesIO(data))


@contextmanager
def open_write(path: str) -> Iterator[BinaryIO]:
    """Like `write_bytes`, for content that need not fit in memory. Nothing appears if the block raises."""
    if not is_remote(path):
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device is written to, not replaced.
            with open(path, "wb") as stream:
                yield stream
            return
        path = os.path.realpath(path)
    with tempfile.TemporaryFile() as spool:
        yield cast(BinaryIO, spool)
        spool.seek(0)
        _writable(path).publish(path, spool)


def list_names(folder: str) -> list[str]:
    """The sorted names directly in a folder; none if it does not exist."""
    return _system(folder).list_names(folder)


def _raise(path: str, error: OSError) -> None:
    raise error


def walk(folder: str, on_unreadable: OnUnreadable = _raise, depth: int | None = None) -> Iterator[FileInfo]:
    """Every file under a folder, at most `depth` folders down, lazily and in a fixed order."""
    return _system(folder).walk(folder, on_unreadable, depth)


def walk_quickly(folder: str, on_unreadable: OnUnreadable, depth: int | None) -> Iterator[FileInfo]:
    """`walk`, for a caller that does not mind the order."""
    if is_remote(folder):
        return _STORES[split_scheme(folder)[0]]().walk_side_by_side(folder, depth)
    return walk(folder, on_unreadable, depth)


def move(path: str, new_path: str) -> None:
    """Within one folder's tree. The file appears whole or not at all, and its bytes do not pass through here."""
    _writable(path).move(path, new_path)


def delete(path: str) -> None:
    _writable(path).delete(path)


def delete_folder(folder: str) -> None:
    _writable(folder).delete_folder(folder)


def delete_unfinished(folder: str) -> None:
    """Remove what killed writes left. Only the holder of the folder's lock may call this."""
    for entry in list_names(folder):
        if entry.endswith(local.UNFINISHED_SUFFIX):
            delete(join(folder, entry))
