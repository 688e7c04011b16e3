"""Jobs that end before a private Ray would have paid for its start. They run in the driver."""

import os
import sys
from collections.abc import Generator

import pyarrow as pa

from ray_caption.batch import local
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import ImageWork
from ray_caption.distributed.cluster.scope import current_limits

_MAX_THREADS = 8  # One model gains little from more.


def is_small(work: ImageWork, images: int) -> bool:
    """A job that names a Ray or its workers gets them, as does one whose program has a Ray already."""
    has_ray = os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    return images <= work.model.needs.small_job and not (has_ray or work.settings.workers)


def process_images(work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
    import torch

    limits, callers_threads = current_limits(), torch.get_num_threads()
    device = "cuda" if limits.gpus != 0 and torch.cuda.is_available() else "cpu"
    threads = min(callers_threads, limits.cpus or _MAX_THREADS, _MAX_THREADS)
    try:
        yield from local.process_images(work, plan, threads, device)
    finally:
        torch.set_num_threads(callers_threads)
