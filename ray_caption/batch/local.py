"""The batch job's work without Ray: the same loader and predictor, one block after another."""

from collections.abc import Generator

import pyarrow as pa

from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import ImageWork
from ray_caption.progress import counted, log

_TASK_ROWS, _BLOCK_ROWS = 512, 64


def process_images(work: ImageWork, plan: Plan, threads: int, device: str = "cpu") -> Generator[pa.Table, None, None]:
    """Stream result blocks for the plan's pending items, from this process."""
    config, images = work.device_config(device, threads), counted(plan.count_pending(), "image")
    log.info("%s %s on %s, %s, without Ray", work.verb, images, "GPU" if device == "cuda" else "CPU", config.precision)
    predict = work.block_predictor(config)
    load = work.loader(work.batch_size(device) or _BLOCK_ROWS)
    for items in plan.pending_items(_TASK_ROWS):
        yield from map(predict, load(items))
