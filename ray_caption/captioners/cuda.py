"""Keeping a GPU busy: the backbone takes the next batch while the search, with its many small steps, takes this one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def one_ahead(launch: Callable[[Batch], Result], batches: Iterable[Batch], stream: Any) -> Iterator[Result]:
    """Like `map`, but the next batch is launched on `stream` before this one's result is yielded.

    The caller must fetch something of each result to the host before it asks for the next. Only then may the
    result's memory go back to `stream`.
    """
    launched: list[tuple[Result, Any]] = []
    for batch in batches:
        with torch.cuda.stream(stream):
            launched.append((launch(batch), stream.record_event()))
        if len(launched) == 2:
            yield _when_ready(*launched.pop(0), stream.device)
    if launched:
        yield _when_ready(*launched.pop(), stream.device)


def _when_ready(result: Result, done: Any, device: torch.device) -> Result:
    torch.cuda.current_stream(device).wait_event(done)  # That card waits, and the host does not.
    return result
