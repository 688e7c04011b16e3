"""How many images move at once. Each block and task costs the driver the same, so they are as large as is safe.

Two things bound them: the object store, and the work that a kill loses.
"""

import math
from typing import NamedTuple

from ray_caption.batch.devices import GPU_BATCH
from ray_caption.batch.predictor import ImageWork
from ray_caption.distributed.cluster.sizing import Pool

_BLOCK_BYTES = {"cpu": 10 * 2**20, "cuda": 150 * 2**20}
"""A GPU overlaps the batches within a block, so its blocks are large."""
_MAX_BLOCK_ROWS, _MAX_TASK_ROWS = 1024, 4096
_JPEG_RATIO = 16
_LONG_JOBS_CPU_BATCH = 64
"""The slowest bundled model takes 40 seconds over these, in float32 on one core with only AVX2."""
_BLOCKS_IN_A_LONG_JOB = 32
"""For each worker. The last block, which other workers may wait for, is then a small share of the time."""
_SLOW_WORKERS_RATE = {"cpu": 5, "cuda": 200}
"""Images a second. Sizes must be chosen before any rate is known."""
_MIN_PARTS, _MIN_BUNDLES = 10, 16
_BLOCKS_QUEUED = {"cpu": 8, "cuda": 1}
_MIN_QUEUE_BYTES = 128 * 2**20
_BLOCKS_A_LOADER_HOLDS = 2
_BUNDLES_AN_ACTOR_HOLDS = 3  # One at work, one waiting, and one that is being gathered
_STORE_SHARE = 0.8


class Sizes(NamedTuple):
    block_rows: int
    """What a loader hands on at once, and what a model takes at once."""
    block_bytes: int
    task_rows: int
    """Of a loading task."""
    bundle_rows: int
    """Of one call to an actor, which returns one block of results. It is a whole number of blocks."""
    part_rows: int
    """Of a staged part."""
    queue_bytes: int
    """What may wait between two steps."""

    @property
    def has_bundles(self) -> bool:
        return self.bundle_rows > self.block_rows


def fit_sizes(work: ImageWork, pool: Pool, images: int, store_bytes: float) -> Sizes:
    """`store_bytes` is the size of the whole cluster's object store."""
    options, device = work.decode_options, pool.device
    image_bytes = options.size**2 * 3 // (_JPEG_RATIO if options.jpeg_quality else 1)
    block_rows = _rows_per_block(work, pool, images, image_bytes)
    block_bytes = block_rows * image_bytes
    task_blocks = max(1, min(_MAX_TASK_ROWS, images // (4 * pool.feeders)) // block_rows)
    queue_bytes = max(_BLOCKS_QUEUED[device] * (pool.workers + pool.feeders) * block_bytes, _MIN_QUEUE_BYTES)
    # A kill loses the bundle that an actor is at, and the part that is being filled.
    between_commits = _SLOW_WORKERS_RATE[device] * work.settings.commit_seconds
    part_rows = max(block_rows, min(int(pool.workers * between_commits), images // _MIN_PARTS))

    bundle_blocks = 1
    if pool.gpus_each and not work.batch_size(device):  # A model that names its batch may be slow.
        room = (_STORE_SHARE * store_bytes - queue_bytes) / block_bytes - _BLOCKS_A_LOADER_HOLDS * pool.feeders
        limits = (
            task_blocks,
            between_commits / block_rows,
            room / (_BUNDLES_AN_ACTOR_HOLDS * pool.workers),
            images / (_MIN_BUNDLES * pool.workers * block_rows),
        )
        bundle_blocks = max(1, int(min(limits)))
    return Sizes(block_rows, block_bytes, task_blocks * block_rows, bundle_blocks * block_rows, part_rows, queue_bytes)


def _rows_per_block(work: ImageWork, pool: Pool, images: int, image_bytes: int) -> int:
    if work.settings.batch_size:
        return work.settings.batch_size
    rows = fitted = min(_BLOCK_BYTES[pool.device] // image_bytes, _MAX_BLOCK_ROWS)
    if asked := work.batch_size(pool.device):
        grown = min(fitted, _LONG_JOBS_CPU_BATCH, images // (_BLOCKS_IN_A_LONG_JOB * pool.workers)) // asked * asked
        rows = max(asked, grown) if work.model.needs.cpu_batch_may_grow else asked
    elif pool.gpus_each:  # One loader makes a whole block, so a small job needs smaller ones to use them all.
        rows = min(fitted, GPU_BATCH * max(1, images // (4 * pool.feeders * GPU_BATCH)))
    return max(1, min(rows, math.ceil(images / pool.workers)))
