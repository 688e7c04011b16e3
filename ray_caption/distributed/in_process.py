"""The work of `caption`, `extract` and `topics` without Ray, and the choice of when Ray is worth its start."""

import itertools
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING

import pyarrow as pa

from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import BlockPredictor, ImageWork
from ray_caption.distributed.cluster.gpus import own_gpus_work
from ray_caption.distributed.cluster.scope import current_limits
from ray_caption.distributed.cluster.sizing import Node, Pool, size_inference
from ray_caption.distributed.pace import Pace
from ray_caption.progress import counted, log

if TYPE_CHECKING:
    from ray_caption.training.topics.extractor import TopicResult, TopicTask

_TASK_ROWS, _BLOCK_ROWS = 512, 64
_MAX_WORKERS = 4  # They share Python's lock, and one decoding process.
_MAX_THREADS = 8
_MIN_IMAGES_PER_WORKER = 64  # Fewer do not pay for loading another copy of the model.
_FEW_IMAGES = 2000
"""On a larger machine, a job of more is sure to gain by Ray."""
_RAYS_START_SECONDS, _RAYS_OVERHEAD = 10, 1.15
_FIRST_JUDGEMENT_SECONDS = 2


def has_ray() -> bool:
    """Whether the user has named a Ray, or the program has one already."""
    return bool(os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized()))


def begins_here(work: ImageWork, images: float = math.inf) -> bool:
    """A job that names a Ray or its workers gets them. Any other starts Ray only for cores or GPUs that would idle."""
    if has_ray() or work.settings.workers or not work.model.needs.runs_in_driver:
        return False
    return images <= _FEW_IMAGES or (_cores() <= _MAX_WORKERS and not this_machine().gpus)


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, current_limits().cpus or cores)


def this_machine() -> Node:
    """As much of it as the job may use."""
    import torch

    most = current_limits().gpus
    gpus = torch.cuda.device_count() if most != 0 else 0
    gpus = min(gpus, most or gpus) if gpus and own_gpus_work() else 0
    return Node(_cores(), gpus, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def pool_for(work: ImageWork, images: int) -> Pool:
    """Each worker is a thread with its own copy of the model."""
    cpus, gpus, memory = this_machine()
    node, needs = Node(min(cpus, _MAX_THREADS), gpus, memory), work.model.needs
    fitting = 1 if gpus else size_inference([node], images, None, needs).workers
    workers = max(1, min(fitting, _MAX_WORKERS, images // _MIN_IMAGES_PER_WORKER))
    return size_inference([node], images, workers, needs)


def process_images(work: ImageWork, plan: Plan, pool: Pool) -> Generator[pa.Table, None, None]:
    """Stream result blocks for the plan's pending items, from this process."""
    config, images = work.device_config(pool.device, pool.threads, pool.workers), counted(plan.count_pending(), "image")
    log.info("%s %s on %s, %s, without Ray", work.verb, images, "GPU" if pool.gpus_each else "CPU", config.precision)
    with _each_message_once():
        predictors = [BlockPredictor(work, config) for _ in range(pool.workers)]
    load = work.loader(work.batch_size(pool.device) or _BLOCK_ROWS)
    blocks = itertools.chain.from_iterable(map(load, plan.pending_items(_TASK_ROWS)))
    yield from _side_by_side(predictors, blocks) if pool.workers > 1 else map(predictors[0], blocks)


def _side_by_side(predictors: list[BlockPredictor], blocks: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The calling thread reads and decodes meanwhile, so Ctrl-C need not wait for a slow file."""
    free: SimpleQueue[BlockPredictor] = SimpleQueue()
    for predictor in predictors:
        free.put(predictor)

    def predict(block: pa.Table) -> pa.Table:
        predictor = free.get()
        try:
            return predictor(block)
        finally:
            free.put(predictor)

    threads = ThreadPoolExecutor(len(predictors))
    coming: deque[Future[pa.Table]] = deque()
    try:
        for block in blocks:
            coming.append(threads.submit(predict, block))
            while coming and (coming[0].done() or len(coming) > 2 * len(predictors)):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


@contextmanager
def _each_message_once() -> Iterator[None]:
    told: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeated = record.getMessage() in told
        told.add(record.getMessage())
        return not is_repeated

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def _borrowing_torch() -> Iterator[None]:
    """The calling program gets its number of threads back, and its GPU's memory."""
    import torch

    callers_threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(callers_threads)
        torch.cuda.empty_cache()


def train_extractor(task: "TopicTask", on_step: Callable[[int, int], None]) -> "TopicResult":
    import torch

    from ray_caption.training.topics import extractor

    pool = size_inference([this_machine()], len(task.folds), workers=1)
    words = counted(task.counts.shape[1], "topic word")
    log.info("Learning %s on %s, without Ray", words, "GPU" if pool.gpus_each else "CPU")
    with _borrowing_torch():
        torch.set_num_threads(pool.threads)
        return extractor.train_extractor(task, torch.device(pool.device), on_step)


def process_until_ray_pays(work: ImageWork, plan: Plan) -> Generator[pa.Table, None, bool]:
    """Returns whether it left the rest to Ray."""
    pool = pool_for(work, plan.count_pending())
    forecast = Forecast(work, pool, this_machine())
    with _borrowing_torch(), closing(process_images(work, plan, pool)) as results:
        for block in results:
            yield block
            if work.folder and forecast.favours_ray(block, plan, time.monotonic()):
                log.info("Ray will be faster for the rest.")
                return True
    return False


class Forecast:
    """Sets a job's pace in this process against the pace that Ray's workers would have on the whole machine."""

    def __init__(self, work: ImageWork, pool: Pool, machine: Node) -> None:
        self._needs, self._pool, self._machine = work.model.needs, pool, machine
        self._began: float | None = None
        self._images, self._totals = 0, Pace(0, 0, 0)
        self._next_judgement: float = _FIRST_JUDGEMENT_SECONDS

    def favours_ray(self, block: pa.Table, plan: Plan, now: float) -> bool:
        """Count one block. The time up to the first is start-up, and says nothing."""
        if self._began is None:
            self._began = now
            return False
        self._images += len(block)
        self._totals = self._totals.plus(block)
        if now - self._began < self._next_judgement:
            return False
        self._next_judgement *= 2
        left = plan.count_pending()
        on_ray = size_inference([self._machine], left, None, self._needs)
        pace = Pace(*(seconds / self._images for seconds in self._totals))
        gain_each = (now - self._began) / self._images - _RAYS_OVERHEAD * pace.seconds_per_image(self._pool, on_ray)
        return left * gain_each > _RAYS_START_SECONDS
