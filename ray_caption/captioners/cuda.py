"""Keeping a GPU busy. The search has thousands of small steps, and launching them takes longer than running them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ray_caption.models.compat import map_tensors, tensors_in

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


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Any
    outputs: Any


class Replayed(Generic[Batch, Result]):
    """A function that is recorded as a CUDA graph, and then launched in one call.

    It takes and returns tuples of tensors with a row for each image. Rows must not depend on each other, since a batch
    is padded to a power of two. A result is valid until the next call.
    """

    def __init__(self, function: Callable[[Batch], Result], device: torch.device) -> None:
        self._function, self._device = function, device
        # Above the backbone's priority, so that small kernels do not queue behind its large ones.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._recordings: dict[int, _Recording] = {}

    def __call__(self, batch: Batch) -> Result:
        rows = len(tensors_in(batch)[0])
        padded = 1 << (rows - 1).bit_length()
        with torch.cuda.device(self._device):
            if padded not in self._recordings:
                self._recordings[padded] = self._record(batch, padded)
            graph, inputs, outputs = self._recordings[padded]
            for recorded, new in zip(tensors_in(inputs), tensors_in(batch), strict=True):
                recorded[:rows] = new
            self._on_own_stream(graph.replay)
        return map_tensors(lambda values: values[:rows], outputs)

    def _record(self, batch: Batch, rows: int) -> _Recording:
        def repeated(values: Tensor) -> Tensor:
            return values[torch.arange(rows, device=self._device) % len(values)]

        graph, inputs = torch.cuda.CUDAGraph(), map_tensors(repeated, batch)
        self._on_own_stream(lambda: self._function(inputs))  # Libraries set themselves up on their first call.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return _Recording(graph, inputs, self._function(inputs))

    def _on_own_stream(self, launch: Callable[[], object]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            launch()
        torch.cuda.current_stream().wait_stream(self._stream)
