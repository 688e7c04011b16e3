"""The Ray Data job of `extract` and `caption`: CPU tasks read and decode, a pool of actors runs the model."""

import gc
import logging
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from urllib.parse import quote

import pyarrow as pa
import ray
import ray.data
from ray.util import metrics

from ray_caption.batch.devices import GPU_BATCH, ActorNeeds, DeviceConfig
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import MODEL_SECONDS, BlockPredictor, ImageWork
from ray_caption.batch.staging import Staging
from ray_caption.config.settings import BatchSettings
from ray_caption.distributed.cluster import compat
from ray_caption.distributed.cluster.elastic import ElasticPool, LoaderDemand
from ray_caption.distributed.cluster.gpus import explaining_gpu_faults
from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.ray_logging import quiet_context
from ray_caption.distributed.cluster.resources import MAX_RETRIES, reach
from ray_caption.distributed.cluster.runtime import keep_freed_memory
from ray_caption.distributed.cluster.scope import current_limits, limited_to
from ray_caption.distributed.cluster.shared_paths import check_shared
from ray_caption.distributed.cluster.sizing import Pool, size_inference
from ray_caption.distributed.data.task_items import pack, redeem, tickets_for, unpack
from ray_caption.progress import Meter, counted, log

_BLOCK_BYTES = {"cpu": 10 * 2**20, "cuda": 150 * 2**20}
"""Each block costs the driver the same, and a GPU overlaps the batches within one. So a GPU's blocks are large."""
_BLOCKS_AHEAD = {"cpu": 16, "cuda": 4}
_MAX_BLOCK_ROWS = 1024
_JPEG_RATIO = 16
_MAX_TASK_ROWS = 4096
_SLOW_WORKERS_RATE = {"cpu": 5, "cuda": 200}
"""Images a second. A part must be sized before any rate is known."""
_MIN_PARTS = 10
_ACTOR_RESTARTS = 2
"""After that the job starts a new pool, and it gives up when three pools in a row do nothing."""


class _ModelActor:
    """Holds the model on one worker, and turns blocks of pixels into blocks of results."""

    def __init__(self, shared_work: "ray.ObjectRef[ImageWork]", device_config: DeviceConfig) -> None:
        self._shared_work, self._device_config = shared_work, device_config
        self._predict: BlockPredictor | None = None
        self._building = threading.Lock()
        self._warnings = BufferingHandler(sys.maxsize)
        self._warnings.setLevel(logging.WARNING)
        log.addHandler(self._warnings)
        keep_freed_memory()

    def __call__(self, block: pa.Table) -> pa.Table:
        with explaining_gpu_faults(self._device_config.device):
            # Built on first use: Ray would take an error in the constructor for a dead actor, and hide its cause.
            with self._building:
                if self._predict is None:
                    work: ImageWork = ray.get(self._shared_work)
                    after_crash = ray.get_runtime_context().was_current_actor_reconstructed
                    self._predict = BlockPredictor(work, replace(self._device_config, after_crash=after_crash))
            results = self._predict(block)
        # The actor's own log reaches nobody, so its warnings travel with the rows.
        warnings = "\n".join(record.getMessage() for record in self._warnings.buffer)
        self._warnings.flush()
        return results.append_column("_warnings", pa.repeat(warnings, len(results)))


def _limits_for(needs: ActorNeeds) -> AbstractContextManager[None]:
    limits = current_limits()
    return limited_to(limits if needs.uses_gpu else limits.model_copy(update={"gpus": 0}))


def pool_for(work: ImageWork, images: int) -> Pool:
    """The pool that so many images get, once the cluster has grown as far as it may."""
    with _limits_for(work.model.needs):
        return size_inference(reach(), images, work.settings.workers, work.model.needs)


def process_images(work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
    """Stream result blocks for the plan's pending items, on a new pool whenever the cluster has changed enough."""
    images, changed = plan.count_pending(), threading.Event()
    needs, limits = work.model.needs, current_limits()
    with _limits_for(needs):
        elastic = ElasticPool(lambda nodes: size_inference(nodes, images, work.settings.workers, needs))
    while plan.count_pending():
        gc.collect()  # The actors of a failed pool live for as long as anything refers to them.
        pool = elastic.wait_for_pool()
        check_shared(written=[work.folder] if work.folder else [])
        demand = LoaderDemand(pool, limits.cpus)
        with (
            _dataset(work, plan, pool, demand) as results,
            elastic.watching(pool, _interrupter(results, changed)),
            translate_ray_errors(),
        ):
            blocks: Iterable[pa.Table]
            blocks = results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            blocks = _unpack_staged(blocks, results, plan) if work.staging else blocks
            blocks = publish_progress(blocks, work.folder) if work.folder else blocks
            told: set[str] = set()
            for block in blocks:
                demand.add(block[MODEL_SECONDS].to_numpy().sum())
                _pass_on_warnings(block, told)
                yield block.drop_columns("_warnings")
        if not changed.is_set():
            return
        changed.clear()


def _interrupter(dataset: ray.data.Dataset, interrupted: threading.Event) -> Callable[[], None]:
    """What ends the dataset's stream from another thread. Ray would wait for ever for the actors of a lost node."""
    stop = compat.stream_stopper(dataset)

    def interrupt() -> None:
        interrupted.set()
        stop()

    return interrupt


@contextmanager
def _dataset(work: ImageWork, plan: Plan, pool: Pool, demand: LoaderDemand) -> Iterator[ray.data.Dataset]:
    images, settings, options = plan.count_pending(), work.settings, work.decode_options
    device_config = work.device_config(pool.device, pool.threads, pool.workers)
    log.info("%s %s on %s", work.verb, counted(images, "image"), pool.describe(device_config.precision))

    image_bytes = options.size**2 * 3 // (_JPEG_RATIO if options.jpeg_quality else 1)
    block_rows = _rows_per_block(work, pool, images, image_bytes)
    task_rows = block_rows * max(1, min(_MAX_TASK_ROWS, images // (4 * pool.feeders)) // block_rows)

    # A block ends with its slowest request. An actor that waits for a server therefore works on the next ones too.
    blocks_at_once = 1 + math.ceil(2 * work.model.needs.images_at_once / (pool.workers * block_rows))

    loader = work.loader(block_rows, pool.feeders)

    def load(tickets: pa.Table) -> Iterator[pa.Table]:
        for items in redeem(tickets):
            yield from loader(items)

    # The weights go through the object store: actors need neither the hub nor the model's folder.
    shared_work = ray.put(work)
    with tickets_for(plan.pending_items(task_rows), work.folder) as tickets:
        dataset = ray.data.from_items(tickets, override_num_blocks=len(tickets))
        _configure(quiet_context(dataset), pool, block_rows * image_bytes)
        pixels = compat.map_batches(
            dataset,
            load,
            batch_format="pyarrow",
            num_cpus=pool.feeder_cpus,
            max_retries=MAX_RETRIES,
            compute=ray.data.TaskPoolStrategy(size=min(pool.feeders, len(tickets))),  # Ray warns of idle places.
        )
        results = compat.map_batches(
            pixels,
            _ModelActor,
            fn_constructor_args=(shared_work, device_config),
            batch_format="pyarrow",
            # Blocks of pixels have this size already, but with GPUs Ray insists. It joins blocks of small JPEGs.
            batch_size=block_rows if pool.gpus_each or options.jpeg_quality else None,
            num_cpus=pool.cpus_each,
            num_gpus=pool.gpus_each,
            max_restarts=_ACTOR_RESTARTS,
            compute=ray.data.ActorPoolStrategy(
                size=pool.workers,
                max_concurrent_calls_per_actor=blocks_at_once,
                enable_true_multi_threading=blocks_at_once > 1,
            ),
        )
        if work.staging:
            results = _stage(results, work.staging, pool, max(block_rows, _rows_per_part(images, pool, settings)))
        compat.replace_scaling_requests(results, lambda: [{"CPU": 1}] * demand.cpus())
        compat.hide_restart_warning(results)
        yield results


def _rows_per_block(work: ImageWork, pool: Pool, images: int, image_bytes: int) -> int:
    if work.settings.batch_size:
        return work.settings.batch_size
    fitted = min(_BLOCK_BYTES[pool.device] // image_bytes, _MAX_BLOCK_ROWS)
    if pool.gpus_each:  # One loader makes a whole block, so a small job needs smaller ones to use them all.
        fitted = min(fitted, GPU_BATCH * max(1, images // (4 * pool.feeders * GPU_BATCH)))
    return max(1, min(work.batch_size(pool.device) or fitted, math.ceil(images / pool.workers)))


def _rows_per_part(images: int, pool: Pool, settings: BatchSettings) -> int:
    """A kill loses the part that is being filled."""
    between_commits = int(pool.workers * _SLOW_WORKERS_RATE[pool.device] * settings.commit_seconds)
    return min(between_commits, images // _MIN_PARTS)


def _stage(results: ray.data.Dataset, staging: Staging, pool: Pool, rows_each: int) -> ray.data.Dataset:
    """Tasks write the results. Each part comes back as a single row, which Ray can neither split nor merge."""

    def write(rows: pa.Table) -> Iterator[pa.Table]:
        for part in staging.stage(rows):
            yield pa.table({"part": [pack(part)]})

    return compat.map_batches(
        results,
        write,
        batch_format="pyarrow",
        batch_size=min(rows_each, staging.table.rows_per_part),
        num_cpus=0,  # Loaders that wait for room hold their cores, and only the writers can make that room.
        scheduling_strategy="DEFAULT",  # On the node that has the grids
        max_retries=MAX_RETRIES,
        compute=ray.data.TaskPoolStrategy(size=pool.workers),
    )


def _unpack_staged(blocks: Iterable[pa.Table], results: ray.data.Dataset, plan: Plan) -> Iterator[pa.Table]:
    """A part may take minutes to fill, so the plan is also told of the rows that wait for theirs."""
    arrived = 0
    plan.count_under_way = lambda: compat.rows_made(results, _ModelActor) - arrived
    try:
        for block in blocks:
            for part in block["part"]:
                rows = unpack(part.as_buffer())
                arrived += len(rows)
                yield rows
    finally:
        plan.count_under_way = lambda: 0  # The actors live for as long as anything refers to the dataset.


def _pass_on_warnings(block: pa.Table, told: set[str]) -> None:
    """Each warning once, however many actors raise it."""
    for warning in "\n".join(block["_warnings"].unique().to_pylist()).splitlines():
        if warning and warning not in told:
            told.add(warning)
            log.warning("%s", warning)


def _configure(context: ray.data.DataContext, pool: Pool, block_bytes: int) -> None:
    context.target_max_block_size = block_bytes  # Each block that a loader yields moves on at once.
    context.raise_original_map_exception = True  # Ray's wrapper loses a worker's own error on its way to the driver.
    context.max_consecutive_actor_init_deaths = 10 * pool.workers  # Spot machines also go during start-up.
    # Left alone, fast loaders would fill the whole object store ahead of the actors.
    # With room for only a block each, Ray leaves actors idle.
    ahead = max(_BLOCKS_AHEAD[pool.device] * (pool.workers + pool.feeders) * block_bytes, 256 * 2**20)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=ahead)


def publish_progress(blocks: Iterable[pa.Table], output: str) -> Iterator[pa.Table]:
    """Pass result blocks on, and count them among Ray's own Prometheus metrics. The driver's node exports those."""
    tags = {"output": quote(os.fsencode(output), safe="/:")}  # Ray takes only ASCII in a label.
    rows = metrics.Counter("caption_rows", "Images that have a result, failed or not.", ("output",))
    errors = metrics.Counter("caption_errors", "Images that failed.", ("output", "kind"))
    rate = metrics.Gauge("caption_images_per_second", "The pool's rate since its first result.", ("output",))
    counted = Meter("", None, "images")
    try:
        for block in blocks:
            rows.inc(len(block), tags)
            for kind, count in Counter(block["error_kind"].drop_null().to_pylist()).items():
                errors.inc(count, tags | {"kind": kind})
            counted.update(counted.done + len(block))
            rate.set(counted.rate() or 0, tags)
            yield block
    finally:
        rate.set(0, tags)
