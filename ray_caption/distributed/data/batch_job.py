"""The Ray Data job of `extract` and `caption`: CPU tasks read and decode, a pool of actors runs the model."""

import gc
import logging
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from urllib.parse import quote

import pyarrow as pa
import ray
import ray.data
from ray.util import metrics

from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import MODEL_SECONDS, BlockPredictor, ImageWork
from ray_caption.batch.staging import Staging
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
from ray_caption.distributed.data.notices import Notices
from ray_caption.distributed.data.sizes import Sizes, fit_sizes
from ray_caption.distributed.data.task_items import pack, redeem, tickets_for, unpack
from ray_caption.progress import Meter, counted, log

_ACTOR_RESTARTS = 2
"""After that the job starts a new pool, and it gives up when three pools in a row do nothing."""


class _ModelActor:
    """Holds the model on one worker, and turns blocks of pixels into blocks of results."""

    def __init__(
        self, shared_work: "ray.ObjectRef[ImageWork]", device_config: DeviceConfig, sizes: Sizes, notices: Notices
    ) -> None:
        self._shared_work, self._device_config, self._sizes, self._notices = shared_work, device_config, sizes, notices
        self._predict: BlockPredictor | None = None
        self._building = threading.Lock()
        self._warnings = BufferingHandler(sys.maxsize)
        self._warnings.setLevel(logging.WARNING)
        log.addHandler(self._warnings)
        keep_freed_memory()

    def __call__(self, pixels: pa.Table) -> pa.Table:
        with explaining_gpu_faults(self._device_config.device):
            # Built on first use: Ray would take an error in the constructor for a dead actor, and hide its cause.
            with self._building:
                if self._predict is None:
                    work: ImageWork = ray.get(self._shared_work)
                    after_crash = ray.get_runtime_context().was_current_actor_reconstructed
                    with self._notices.posting():
                        self._predict = BlockPredictor(work, replace(self._device_config, after_crash=after_crash))
            # Each block of a bundle is still in its own piece of the object store, and is read there without a copy.
            blocks = map(pa.table, pixels.to_batches(self._sizes.block_rows)) if self._sizes.has_bundles else [pixels]
            results = pa.concat_tables(map(self._predict, blocks), promote_options="default").combine_chunks()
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
        demand, notices = LoaderDemand(pool, limits.cpus), Notices()
        with (
            _dataset(work, plan, pool, demand, notices) as results,
            elastic.watching(pool, _interrupter(results, changed)),
            translate_ray_errors(),
            ExitStack() as starting,
        ):
            starting.enter_context(notices.shown())
            blocks: Iterable[pa.Table]
            blocks = results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            blocks = _unpack_staged(blocks, results, plan) if work.staging else blocks
            blocks = publish_progress(blocks, work.folder) if work.folder else blocks
            told: set[str] = set()
            for block in blocks:
                starting.close()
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
def _dataset(
    work: ImageWork, plan: Plan, pool: Pool, demand: LoaderDemand, notices: Notices
) -> Iterator[ray.data.Dataset]:
    images, is_jpeg = plan.count_pending(), bool(work.decode_options.jpeg_quality)
    device_config = work.device_config(pool.device, pool.threads, pool.workers)
    log.info("%s %s on %s", work.verb, counted(images, "image"), pool.describe(device_config.precision))

    sizes = fit_sizes(work, pool, images, ray.cluster_resources().get("object_store_memory", 0))

    # A block ends with its slowest request. An actor that waits for a server therefore works on the next ones too.
    blocks_at_once = 1 + math.ceil(2 * work.model.needs.images_at_once / (pool.workers * sizes.block_rows))

    loader = work.loader(sizes.block_rows, pool.feeders)

    def load(tickets: pa.Table) -> Iterator[pa.Table]:
        for items in redeem(tickets):
            yield from loader(items)

    # The weights go through the object store: actors need neither the hub nor the model's folder.
    shared_work = ray.put(work)
    with tickets_for(plan.pending_items(sizes.task_rows), work.folder) as tickets:
        dataset = ray.data.from_items(tickets, override_num_blocks=len(tickets))
        _configure(quiet_context(dataset), pool, sizes)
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
            fn_constructor_args=(shared_work, device_config, sizes, notices),
            batch_format="pyarrow",
            # This joins blocks into bundles, and also blocks of small JPEGs. With GPUs, Ray insists on a size.
            batch_size=sizes.bundle_rows if sizes.has_bundles or pool.gpus_each or is_jpeg else None,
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
            results = _stage(results, work.staging, pool, sizes.part_rows)
        compat.replace_scaling_requests(results, lambda: [{"CPU": 1}] * demand.cpus())
        compat.hide_restart_warning(results)
        yield results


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


def _configure(context: ray.data.DataContext, pool: Pool, sizes: Sizes) -> None:
    context.target_max_block_size = sizes.block_bytes  # Each block that a loader yields moves on at once.
    context.raise_original_map_exception = True  # Ray's wrapper loses a worker's own error on its way to the driver.
    context.max_consecutive_actor_init_deaths = 10 * pool.workers  # Spot machines also go during start-up.
    compat.limit_queues(context, sizes.queue_bytes)  # Fast loaders would fill the object store ahead of the actors.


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
