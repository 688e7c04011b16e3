"""How a loading task gets its items. They go through files, so that the driver holds only names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage import files
from ray_caption.storage.threads import map_ahead

Ticket = dict[str, str | bytes]
"""Has the `path` of a task's items, or else those items `packed`."""


@contextmanager
def tickets_for(tasks: Iterable[pa.Table], folder: str | None) -> Iterator[list[Ticket]]:
    """Signed URLs must not reach storage, and a job without a folder writes nothing. Such items travel inside Ray."""
    scratch = folder and files.join(folder, "_ray")

    def ticket(numbered: tuple[int, pa.Table]) -> Ticket:
        number, items = numbered
        if scratch is None or items[SIGNED_URL].null_count < len(items):
            return {"path": "", "packed": pack(items)}
        path = files.join(scratch, f"items-{number:06d}.arrow")
        files.write_bytes(path, pack(items))
        return {"path": path, "packed": b""}

    if scratch:
        files.delete_folder(scratch)
    try:
        yield list(map_ahead(ticket, enumerate(tasks), ahead=16))
    finally:
        if scratch:
            with suppress(OSError):  # The next run clears it.
                files.delete_folder(scratch)


def redeem(tickets: pa.Table) -> Iterator[pa.Table]:
    return (unpack(each["packed"] or files.read_bytes(each["path"])) for each in tickets.to_pylist())


def pack(table: pa.Table) -> bytes:
    packed = pa.BufferOutputStream()
    with pa.ipc.new_stream(packed, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as stream:
        stream.write_table(table.combine_chunks())
    return packed.getvalue().to_pybytes()


def unpack(packed: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(packed).read_all()
