"""Finding where the members that a list names lie in their containers."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.index import Index
from ray_caption.sources.containers.parquet_images import group_starts, position
from ray_caption.sources.listing import Indexer, look_up
from ray_caption.sources.uris import Address, file_uri, parse_uri
from ray_caption.storage.tables import open_parquet


def place_members(by_container: Callable[[], Iterator[pa.Table]], indexer: Indexer) -> Iterator[pa.Table]:
    """Each container's members with their places, in the order in which they lie.

    Members that cannot be placed stay as they are. Reading them will give the rows their errors.
    """
    addresses = [parse_uri(members["uri"][0].as_py()) for members in by_container()]
    archives = look_up([file_uri(address.path) for address in addresses if address.kind != "parquet"])
    # The indexer gets all the archives at once, so that the cluster can share them.
    indexes, exists = iter(indexer(list(filter(None, archives)))), map(bool, archives)
    for address, members in zip(addresses, by_container(), strict=True):
        if address.kind == "parquet":
            yield _place_rows(address, members)
        else:
            yield _place_in_archive(next(indexes), members) if next(exists) else members


def _place_rows(address: Address, members: pa.Table) -> pa.Table:
    with suppress(OSError, DamagedFileError, ValueError):
        with open_parquet(address.path) as parquet:
            starts = group_starts(parquet)
        positions = [position(parse_uri(uri).member) for uri in members["uri"].to_pylist()]
        groups = pa.array([bisect.bisect(starts, row) - 1 for row, _ in positions], pa.int64())
        placed = members.set_column(members.column_names.index("_offset"), "_offset", groups)
        return placed.take(sorted(range(len(positions)), key=positions.__getitem__))
    return members


def _place_in_archive(index: Index, members: pa.Table) -> pa.Table:
    known = index.distinct_items()
    found = known.take(pc.index_in(members["uri"], value_set=known["uri"].combine_chunks()))
    for name in ("_offset", "_size"):
        members = members.set_column(members.column_names.index(name), name, found[name])
    return members.sort_by("_offset")
