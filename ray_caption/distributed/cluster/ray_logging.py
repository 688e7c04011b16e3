"""Keeping Ray's own messages off the terminal."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import ray.data

from ray_caption.distributed.cluster import compat


def log_path() -> str:
    return os.path.join(compat.logs_folder() or tempfile.gettempdir(), "ray-caption.log")


@contextmanager
def redirect_ray_logs(path: str) -> Iterator[None]:
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.setLevel(logging.INFO)
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.train", "ray.tune")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with compat.cluster_events_to(loggers[0].error), _native_errors_to(path):
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        handler.close()


@contextmanager
def _native_errors_to(path: str) -> Iterator[None]:
    """Ray's C++ writes to descriptor 2. It can be diverted where Python's messages go another way, as in the CLI."""
    if sys.stderr is sys.__stderr__:
        yield
        return
    before = os.dup(2)
    with open(path, "ab") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)


def quiet_context(dataset: ray.data.Dataset) -> ray.data.DataContext:
    """A dataset's own settings, with Ray's progress bars off."""
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    return context
