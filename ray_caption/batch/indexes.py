"""Container indexes, kept beside the output so that a rerun need not read every shard again."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.index import Index, index_container
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.tables import read_parquet, write_parquet

Map = Callable[[Callable[[FileInfo], Index], Iterable[FileInfo]], Iterator[Index]]

_BYTES_WORTH_A_CLUSTER = 64 * 2**20
_INDEX_VERSION = 3  # Raise it when `index_container` would find something else in the same file.


def index_path(output: str, container: FileInfo) -> str:
    stamp = [] if container.stamp is None else [container.stamp]  # Two shards often have the same size and time.
    name = fingerprint(container.path, container.version, _INDEX_VERSION, *stamp)
    return files.join(output, "_index", f"{name}.parquet")


def build_index(output: str, max_bytes: int, container: FileInfo) -> Index:
    index = index_container(container.path, max_bytes)
    if index.problem is None:
        write_parquet(index_path(output, container), index.to_table())
    return index


def index_containers(
    output: str, max_bytes: int, map_on_workers: Map, containers: Sequence[FileInfo]
) -> Iterator[Index]:
    """Each container's index, in order. The missing ones are built and saved."""
    return _indexes(output, functools.partial(build_index, output, max_bytes), map_on_workers, containers)


def index_without_saving(
    output: str | None, max_bytes: int, map_on_workers: Map, containers: Sequence[FileInfo]
) -> Iterator[Index]:
    return _indexes(output, lambda each: index_container(each.path, max_bytes), map_on_workers, containers)


def _indexes(
    output: str | None, build: Callable[[FileInfo], Index], map_on_workers: Map, containers: Sequence[FileInfo]
) -> Iterator[Index]:
    """Workers build the missing ones, unless they are small."""
    paths = _stored_paths(output, containers) if output else [None] * len(containers)
    new = [container for container, path in zip(containers, paths, strict=True) if path is None]
    is_large = len(new) > 1 and sum(container.size for container in new) > _BYTES_WORTH_A_CLUSTER
    built = map_on_workers(build, new) if is_large else map(build, new)
    for container, path in zip(containers, paths, strict=True):
        try:
            index = Index.from_table(read_parquet(path)) if path else next(built)
        except DamagedFileError:  # It is only a cache.
            index = build(container)
        yield index


def _stored_paths(output: str, containers: Sequence[FileInfo]) -> Sequence[str | None]:
    paths = [index_path(output, container) for container in containers]
    if len(paths) <= 1:
        return [path if files.stat(path) else None for path in paths]
    stored = set(files.list_names(files.parent(paths[0])))
    return [path if files.name(path) in stored else None for path in paths]
