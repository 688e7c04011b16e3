"""The batch job's work without Ray: the same loader and predictor, one block after another."""

import os
import sys
from collections.abc import Generator

import pyarrow as pa

from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import BlockPredictor, ImageWork
from ray_caption.distributed.cluster.gpus import own_gpus_work
from ray_caption.distributed.cluster.scope import current_limits
from ray_caption.progress import counted, log

_TASK_ROWS, _BLOCK_ROWS = 512, 64
_MAX_THREADS = 8  # One model gains little from more.


def process_images(work: ImageWork, plan: Plan, threads: int, device: str = "cpu") -> Generator[pa.Table, None, None]:
    """Stream result blocks for the plan's pending items, from this process."""
    config, images = work.device_config(device, threads), counted(plan.count_pending(), "image")
    log.info("%s %s on %s, %s, without Ray", work.verb, images, "GPU" if device == "cuda" else "CPU", config.precision)
    predict = BlockPredictor(work, config)
    load = work.loader(work.batch_size(device) or _BLOCK_ROWS)
    for items in plan.pending_items(_TASK_ROWS):
        yield from map(predict, load(items))


def is_small(work: ImageWork, images: int) -> bool:
    """Whether the job would end before a private Ray had paid for its start.

    A job that names a Ray or its workers gets them, as does one whose program has a Ray already.
    """
    has_ray = os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    return images <= work.model.needs.small_job and not (has_ray or work.settings.workers)


def process_small_job(work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
    """On this machine's GPU if it has one. The calling program gets its number of threads back."""
    import torch

    limits, callers_threads = current_limits(), torch.get_num_threads()
    device = "cuda" if limits.gpus != 0 and torch.cuda.is_available() and own_gpus_work() else "cpu"
    threads = min(callers_threads, limits.cpus or _MAX_THREADS, _MAX_THREADS)
    try:
        yield from process_images(work, plan, threads, device)
    finally:
        torch.set_num_threads(callers_threads)
