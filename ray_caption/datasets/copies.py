"""Finding the photos of a corpus that are byte-for-byte copies of each other, and reading as few as that takes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ray_caption.config.settings import BatchSettings
from ray_caption.sources.containers.index import content_version, index_container
from ray_caption.sources.uris import file_uri, parse_uri
from ray_caption.storage import files

_SAMPLE_BYTES = 256
_READS_IN_FLIGHT = 32
_Map = Callable[[Callable[[str], Hashable], list[str]], Iterable[Hashable]]


def copies_across_splits(splits: Mapping[str, str]) -> list[list[str]]:
    """The groups of equal photos that lie in more than one split. `splits` has each photo's by its `uri`."""

    def narrowed(groups: list[list[str]], key_of: Callable[[str], Hashable], each: _Map = map) -> list[list[str]]:
        """Each group cut up by a key. A photo that cannot be read has none: `extract` will report it."""
        numbered = [(number, uri) for number, group in enumerate(groups) for uri in group]
        by_key = defaultdict(list)
        for (number, uri), key in zip(numbered, each(key_of, [uri for _, uri in numbered]), strict=True):
            if key:
                by_key[number, key].append(uri)
        return [group for group in by_key.values() if len({splits[uri] for uri in group}) > 1]

    def middle(uri: str) -> bytes | None:
        with suppress(FileNotFoundError, PermissionError):
            return files.read_range(parse_uri(uri).path, sizes[uri] // 2, min(_SAMPLE_BYTES, (sizes[uri] + 1) // 2))
        return None

    def content(uri: str) -> str | None:
        with suppress(FileNotFoundError, PermissionError):
            return versions.get(uri) or content_version(files.read_bytes(parse_uri(uri).path))
        return None

    if len(set(splits.values())) < 2:
        return []
    sizes, versions = _sizes_and_versions(splits)
    of_one_size = narrowed([list(splits)], sizes.get)
    with_members = [group for group in of_one_size if any(uri in versions for uri in group)]
    only_files = [group for group in of_one_size if not any(uri in versions for uri in group)]
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
        each: _Map = pool.map if any(map(files.is_remote, splits)) else map
        return narrowed(with_members + narrowed(only_files, middle, each), content, each)


def _sizes_and_versions(uris: Iterable[str]) -> tuple[dict[str, int], dict[str, str]]:
    """From one listing of each folder, and one index of each container, which has its members' checksums too."""
    addresses = list(map(parse_uri, uris))
    sizes, versions, max_bytes = {}, {}, BatchSettings().max_bytes
    for folder in {files.parent(address.path) for address in addresses if address.kind == "file"}:
        found = files.walk(folder, lambda path, error: None, depth=0)
        sizes.update({file_uri(info.path): info.size for info in found if info.size <= max_bytes})
    for container in {address.path for address in addresses if address.kind != "file"}:
        items = index_container(container, max_bytes).items
        for uri, version in zip(items["uri"].to_pylist(), items["source_version"].to_pylist(), strict=True):
            size, _, checksum = (version or "").partition("-")
            if checksum:
                sizes[uri], versions[uri] = int(size), version
    return sizes, versions
