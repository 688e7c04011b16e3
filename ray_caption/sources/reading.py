"""The bytes of many images, with many reads in flight and as few requests as the containers allow."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.index import ITEMS, content_version, index_container, is_container
from ray_caption.sources.containers.parquet_images import position, read_parquet_images
from ray_caption.sources.containers.zips import read_zip_members
from ray_caption.sources.downloads import Downloader
from ray_caption.sources.uris import MEMBER_SCHEMES, Address, file_uri, is_url, parse_uri
from ray_caption.sources.urls import SIGNED_URL, url_uri
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo, FileTooLargeError
from ray_caption.storage.tables import conform

_RANGE_BYTES, _BYTES_IN_FLIGHT = 4 << 20, 128 << 20
_URLS_AHEAD = 4
"""Times the reads in flight, so that the others go on while one waits for a slow host."""

PLANNED = ITEMS.append(pa.field(SIGNED_URL, pa.string()))
"""What it takes to read an image."""


class _Item(NamedTuple):
    uri: str
    address: Address
    version: str | None
    offset: int | None
    size: int | None
    signed_url: str | None


class Content(NamedTuple):
    data: bytes | OSError | DamagedFileError
    version: str | None


def as_items(uris: Sequence[str]) -> pa.Table:
    """Items for images that no listing has placed. A URL may come with its signature."""
    rows = [{"uri": url_uri(uri), SIGNED_URL: uri} if is_url(uri) else {"uri": uri} for uri in uris]
    return pa.Table.from_pylist(rows, PLANNED)


def listed_names(items: pa.Table) -> list[str]:
    """The way back from `as_items`."""
    return pc.coalesce(items[SIGNED_URL], items["uri"]).to_pylist()


def uri_of(name: str, urls: UrlSettings | None = None) -> str:
    """From a path or a `uri`. A URL is refused without `urls`."""
    is_uri = name.startswith((*MEMBER_SCHEMES, "file://")) or (urls and is_url(name))
    return name if is_uri else file_uri(files.resolve(name))


def read_image(name: str, urls: UrlSettings | None = None) -> bytes:
    """One image, by its path or its `uri`."""
    items = as_items([uri_of(name, urls)])
    ((data, _),) = read_items(items, 1, BatchSettings().max_bytes, urls)
    if not isinstance(data, bytes):
        raise data
    return data


def read_items(
    items: pa.Table, reads_in_flight: int, max_bytes: int, urls: UrlSettings | None = None
) -> Iterator[Content]:
    """One result for each item, in order. A URL is fetched only for a caller that passes `urls`."""
    columns = (column.to_pylist() for column in conform(items, PLANNED).columns)
    parsed = [_Item(uri, parse_uri(uri), *rest) for uri, *rest in zip(*columns, strict=True)]
    pool, downloader = ThreadPoolExecutor(reads_in_flight), Downloader(urls) if urls else None
    read = functools.partial(_read_group, max_bytes=max_bytes, downloader=downloader)
    try:
        for kind, run in itertools.groupby(parsed, _streamed_kind):
            if kind == "parquet":
                yield from itertools.chain.from_iterable(map(read, _rising_rows(run)))
            elif kind == "zip":
                for _, members in itertools.groupby(run, lambda item: item.address.path):
                    yield from read(list(members))
            else:
                yield from _read_ahead(_read_together(run), read, pool, reads_in_flight)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        if downloader:
            downloader.close()


def _streamed_kind(item: _Item) -> str | None:
    """The kind of container, if it is one that is read in a single pass."""
    return item.address.kind if item.address.kind in ("parquet", "zip") else None


def _read_ahead(
    groups: Iterable[list[_Item]],
    read: Callable[[list[_Item]], Iterator[Content]],
    pool: ThreadPoolExecutor,
    reads_in_flight: int,
) -> Iterator[Content]:
    """In order, with the reads bounded in number and in bytes."""
    waiting: deque[tuple[Future[list[Content]], int]] = deque()
    largest = held = 0

    def take() -> list[Content]:
        nonlocal largest, held
        coming, size = waiting.popleft()
        contents, held = coming.result(), held - size
        largest = max(1, largest, *(len(data) for data, _ in contents if isinstance(data, bytes)))
        return contents

    for group in groups:
        # A file of unknown size is taken to be like the largest so far. Before the first, it is taken to be large.
        size = sum(item.size or largest or _BYTES_IN_FLIGHT // 4 for item in group)
        may_overtake = group[0].address.kind == "url" and reads_in_flight > 1
        most = _URLS_AHEAD * reads_in_flight if may_overtake else reads_in_flight
        while waiting and (len(waiting) >= most or size + held > _BYTES_IN_FLIGHT):
            yield from take()
        waiting.append((pool.submit(list, read(group)), size))
        held += size
    while waiting:
        yield from take()


def _rising_rows(items: Iterable[_Item]) -> list[list[_Item]]:
    """Runs of Parquet rows that one pass over a file can stream."""
    runs: list[list[_Item]] = []
    last = ("", (0, 0))
    for item in items:
        place = (item.address.path, position(item.address.member))
        if place[0] != last[0] or place[1] <= last[1]:
            runs.append([])
        runs[-1].append(item)
        last = place
    return runs


def _read_together(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    for (_, kind), run in itertools.groupby(items, lambda item: item.address[:2]):
        if kind == "tar":
            # Neighbours in a shard share one ranged read.
            yield from (list(near) for _, near in itertools.groupby(run, _range_of))
        else:
            yield from ([item] for item in run)


def _range_of(item: _Item) -> object:
    if item.offset is None or item.size is None or item.size > _RANGE_BYTES:
        return item.uri
    return item.offset // _RANGE_BYTES


def _read_group(group: Sequence[_Item], max_bytes: int, downloader: Downloader | None) -> Iterator[Content]:
    """A failure goes to all of the group's items that are still unread."""
    address, done = group[0].address, 0
    try:
        if address.kind == "file" and is_container(address.path):
            # The listing could not read this container whole, and names it so that it gets an error row.
            problem = index_container(address.path, max_bytes=0).problem
            raise problem or DamagedFileError(f"{address.path} holds images, but is not one itself.")
        if address.kind == "file":
            data, info = files.read(address.path, max_bytes)
            yield Content(data, info.version)
            return
        if address.kind == "url":
            yield _download(group[0], max_bytes, downloader)
            return
        members: Iterable[bytes | OSError | DamagedFileError | None]
        if address.kind == "tar":
            members = _read_tar(group, max_bytes)
        elif address.kind == "zip":
            members = read_zip_members(address.path, [item.address.member for item in group], max_bytes)
        else:
            members = read_parquet_images(address.path, [position(item.address.member) for item in group])
        for item, member in zip(group, members, strict=True):
            yield _checked(item, member, max_bytes)
            done += 1
    except (OSError, DamagedFileError, ValueError) as error:
        # A ValueError stands for a name that no file can have. A fault of this worker's own is not caught.
        failure = FileNotFoundError(str(error)) if isinstance(error, ValueError) else error
        version = error.info.version if isinstance(error, FileTooLargeError) else None
        yield from (Content(failure, item.version or version) for item in group[done:])


def _download(item: _Item, max_bytes: int, downloader: Downloader | None) -> Content:
    if downloader is None:
        raise PermissionError("this command fetches no URL")
    data, version = downloader.read(item.signed_url or item.uri, max_bytes)
    return Content(data, version or content_version(data))


def _checked(item: _Item, data: bytes | OSError | DamagedFileError | None, max_bytes: int) -> Content:
    if isinstance(data, Exception):
        return Content(data, item.version)
    if data is None:
        return Content(FileNotFoundError(f"{item.address.path} has no row {item.address.member}"), None)
    version = content_version(data)
    if len(data) > max_bytes:
        return Content(FileTooLargeError(FileInfo(item.uri, len(data), version), max_bytes), version)
    if item.version not in (None, version, str(len(data))):
        return Content(ConnectionError(f"{item.address.path} changed after it was listed"), None)
    return Content(data, item.version or version)


def _read_tar(group: Sequence[_Item], max_bytes: int) -> list[bytes]:
    spans = [_span(item) for item in group]
    if len(group) == 1 and spans[0][1] > max_bytes:
        raise FileTooLargeError(FileInfo(group[0].uri, spans[0][1], str(spans[0][1])), max_bytes)
    start, end = min(offset for offset, _ in spans), max(offset + size for offset, size in spans)
    data = files.read_range(group[0].address.path, start, end - start)
    return [data[offset - start : offset - start + size] for offset, size in spans]


def _span(item: _Item) -> tuple[int, int]:
    if item.offset is not None and item.size is not None:
        return item.offset, item.size
    # A member that is read on its own comes without its place in the shard.
    spans = _spans_in(files.stat(item.address.path))
    if item.uri not in spans:
        raise FileNotFoundError(f"{item.address.path} has no member {item.address.member}")
    return spans[item.uri]


@functools.lru_cache(maxsize=8)
def _spans_in(shard: FileInfo | None) -> dict[str, tuple[int, int]]:
    if shard is None:
        return {}
    index = index_container(shard.path, max_bytes=0)
    if isinstance(index.problem, OSError):
        raise index.problem
    return {row["uri"]: (row["_offset"], row["_size"]) for row in index.items.to_pylist()}
