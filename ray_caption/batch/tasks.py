"""Cutting a plan's images into the tasks of the loaders, so that each container is read once, from front to back."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.batch.scratch import BUCKETS, Scratch, rebatch
from ray_caption.sources.listing import Indexer
from ray_caption.sources.placing import place_members
from ray_caption.sources.uris import is_member
from ray_caption.storage.tables import rows_where


def cut_into_tasks(
    read_items: Callable[[], Iterator[pa.Table]], rows_each: int, scratch: Scratch, indexer: Indexer
) -> Iterator[pa.Table]:
    """The items keep their order, but for the members of containers that a list names.

    Those come last, sorted, or a shuffled list would have each container read again for every image.
    """
    has_unplaced = False

    def in_order() -> Iterator[pa.Table]:
        nonlocal has_unplaced
        for items in read_items():
            is_placed = ~_lacks_place(items).to_numpy()
            has_unplaced |= not is_placed.all()
            yield rows_where(items, is_placed)

    def members() -> Iterator[pa.Table]:
        if has_unplaced:
            unplaced = (items.filter(_lacks_place(items)) for items in read_items())
            yield from _sorted_members(filter(len, unplaced), scratch, indexer)

    return _as_tasks(itertools.chain(in_order(), members()), rows_each)


def _containers(members: pa.Table) -> pa.Array:
    return pc.list_element(pc.split_pattern(members["uri"], "::", max_splits=1), 1)


def _lacks_place(items: pa.Table) -> pa.ChunkedArray:
    return pc.and_(is_member(items["uri"]), items["_offset"].is_null())


def _sorted_members(unplaced: Iterator[pa.Table], scratch: Scratch, indexer: Indexer) -> Iterator[pa.Table]:
    first = next(unplaced)
    scratch.spill("members", first.schema, itertools.chain([first], unplaced), key=_containers)

    def by_container() -> Iterator[pa.Table]:
        for bucket in range(BUCKETS):
            members = scratch.bucket("members", bucket)
            numbers = _containers(members).combine_chunks().dictionary_encode().indices.to_numpy()
            members, start = members.take(np.argsort(numbers, kind="stable")), 0
            for count in np.bincount(numbers):
                yield members.slice(start, count)
                start += count

    yield from place_members(by_container, indexer)


def _as_tasks(tables: Iterable[pa.Table], rows_each: int) -> Iterator[pa.Table]:
    """A Parquet row group can only be read from its start, so a task that begins one also ends it."""
    held: list[pa.Table] = []
    for task in rebatch(tables, rows_each):
        if held:
            (last,) = _row_groups(held[-1].slice(len(held[-1]) - 1))
            continued = _row_groups(task).count(last) if last else 0  # A group's rows lie together.
            held += [task.slice(0, continued)] if continued else []
            task = task.slice(continued)
            if len(task):
                yield pa.concat_tables(held).combine_chunks()
                held = []
        held += [task] if len(task) else []
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _row_groups(items: pa.Table) -> list[tuple[str, int] | None]:
    """For each item its Parquet file and row group, if it is in one."""
    pairs = zip(items["uri"].to_pylist(), items["_offset"].to_pylist(), strict=True)
    return [(uri.partition("::")[2], group) if uri.startswith("parquet://") else None for uri, group in pairs]
