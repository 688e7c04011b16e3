"""A model in a process of its own, so that a photo which crashes it costs only that photo's row."""

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

from ray_caption.captioners.prompted.base import Answerer
from ray_caption.captioners.prompted.reply import Reply
from ray_caption.errors import RayCaptionError
from ray_caption.images.decoding import blank_jpeg
from ray_caption.storage.tables import ErrorKind
from ray_caption.text.prompts import DEFAULT_PROMPT

_model: list[Answerer] = []
"""In the child process, once it is loaded."""


class IsolatedAnswerer:
    """Answers as the model that `load` gives. After a crash it starts a new process, and finds the photo at fault."""

    def __init__(self, name: str, load: Callable[[], Answerer]) -> None:
        self._name, self._load = name, load

    def __call__(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        with suppress(BrokenProcessPool):
            return self._ask(jpegs, prompts)
        return list(map(self._ask_alone, jpegs, prompts))

    def _ask_alone(self, jpeg: bytes, prompt: str) -> Reply:
        """A photo is at fault only if a plain grey image gets through."""
        with suppress(BrokenProcessPool):
            return self._ask([jpeg], [prompt])[0]
        try:
            self._ask([blank_jpeg()], [DEFAULT_PROMPT])
        except BrokenProcessPool:
            raise RayCaptionError(
                f"{self._name} crashes its process, even on a plain grey image. Check its code and the node's memory."
            ) from None
        return Reply(None, "The captioner's process crashed on it.", ErrorKind.REFUSED)

    def _ask(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        try:
            return self._process.submit(_answer, self._load, jpegs, prompts).result()
        except BrokenProcessPool:
            del self._process
            raise

    @functools.cached_property
    def _process(self) -> ProcessPoolExecutor:
        # A fork would inherit Ray's threads, and could not use a GPU.
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)


def _answer(load: Callable[[], Answerer], jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
    if not _model:
        _model.append(load())
    return list(_model[0](jpegs, prompts))


def _end_with_parent() -> None:
    """A killed actor cannot end its child, which would keep its memory on the GPU."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
