"""Google Cloud Storage and Azure Blob Storage as ReadableStores, through fsspec.

The messages of their errors are our own, because a client's can quote a token.
"""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec
from fsspec.asyn import sync

from ray_caption.errors import InputError
from ray_caption.storage.filesystem import FileInfo, FileTooLargeError, NoCredentialsError, OnUnreadable, open_ranged
from ray_caption.storage.threads import map_ahead

_EXTRAS = {"gs": "gcs", "az": "azure"}
_LISTERS = 16

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # It would print a traceback for each failed request.


@functools.cache
def client(scheme: str) -> Any:
    try:
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
    except ImportError:
        raise InputError(f"{scheme}:// needs ray-caption[{_EXTRAS[scheme]}]. Install that on every node.") from None
    except ValueError:
        how = "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING" if scheme == "az" else "its credentials"
        raise InputError(f"The settings for {scheme}:// cannot be used. Check {how}.") from None


@contextmanager
def _store_of(path: str) -> Iterator[Any]:
    """The path's client, with its errors translated."""
    store = client(path.partition("://")[0])
    try:
        yield store
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except Exception as error:  # The two clients and their transports share no base class.
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        if status == 404:
            raise FileNotFoundError(f"{path} does not exist") from None
        if status == 401 or type(error).__name__ in ("ClientAuthenticationError", "RefreshError"):
            raise NoCredentialsError(f"The store refused the credentials for {path}; check them") from None
        if status in (400, 403, 409) or isinstance(error, ValueError) or str(error).startswith("Forbidden"):
            raise PermissionError(f"The store refused {path}; check its name and your permissions") from None
        raise ConnectionError(f"The store cannot be reached for {path} ({type(error).__name__})") from None


def _file_info(path: str, details: dict[str, Any]) -> FileInfo:
    return FileInfo(path, int(details["size"]), str(details.get("generation") or details["etag"]).strip('"'))


def _details(path: str) -> dict[str, Any]:
    try:
        with _store_of(path) as store:
            return store.info(path)
    except FileNotFoundError:
        return {"type": None}


def _object_details(path: str) -> dict[str, Any]:
    """gcsfs's `info` also lists the path, in case it is a folder. A listing costs twelve times as much as a read."""
    if not path.startswith("gs://"):
        return _details(path)
    try:
        with _store_of(path) as store:
            return sync(store.loop, store._get_object, path)
    except FileNotFoundError:
        return {"type": None}


def stat(path: str) -> FileInfo | None:
    details = _object_details(path)
    return _file_info(path, details) if details["type"] == "file" else None


def is_folder(path: str) -> bool:
    return _details(path)["type"] == "directory"


def _existing(path: str) -> FileInfo:
    info = stat(path)
    if info is None:
        raise FileNotFoundError(f"{path} does not exist")
    return info


def read(path: str, limit: int | None) -> tuple[bytes, FileInfo]:
    # The version is taken first. If the file changes in between, the next run sees a change and reads it again.
    info = _existing(path)
    if limit is not None and info.size > limit:
        raise FileTooLargeError(info, limit)
    with _store_of(path) as store:
        return store.cat_file(path), info


def read_range(path: str, offset: int, size: int) -> bytes:
    with _store_of(path) as store:
        return store.cat_file(path, start=offset, end=offset + size) if size else b""


def open_read(path: str) -> BinaryIO:
    return open_ranged(_existing(path).size, functools.partial(read_range, path))


def _entries(folder: str) -> dict[str, dict[str, Any]]:
    """What lies directly in a folder, by path."""
    try:
        with _store_of(folder) as store:
            listed = store.ls(folder, detail=True)
    except FileNotFoundError:
        return {}
    scheme = folder.partition("://")[0]
    # Consoles keep an empty object whose name ends in a slash for each folder that they make.
    listed = [each for each in listed if each["type"] == "directory" or not each["name"].endswith("/")]
    by_path = {f"{scheme}://{each['name'].rstrip('/')}": each for each in listed}
    return {path: by_path[path] for path in sorted(by_path) if path.startswith(f"{folder}/")}


def list_names(folder: str) -> list[str]:
    return [path.rpartition("/")[2] for path in _entries(folder)]


def walk(folder: str, on_unreadable: OnUnreadable, depth: int | None) -> Iterator[FileInfo]:
    # A listing is whole or it raises, so on_unreadable is never called.
    return walk_side_by_side(folder, depth)


def walk_side_by_side(folder: str, depth: int | None) -> Iterator[FileInfo]:
    folders, level = [folder], 0
    while folders and (depth is None or level <= depth):
        below = []
        for entries in map_ahead(_entries, folders, _LISTERS):
            below += [path for path, details in entries.items() if details["type"] == "directory"]
            yield from (_file_info(path, details) for path, details in entries.items() if details["type"] == "file")
        folders, level = below, level + 1
