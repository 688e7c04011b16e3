"""Training on a cluster: the decoder on Ray Train, and the topic extractor as one task."""

import secrets
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import ray
import ray.train
import ray.train.torch
import torch
from numpy.typing import NDArray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_caption.artifacts.training_run import CHECKPOINT_FILE, PAUSE_FILE, RUN_FILE, TrainingRun
from ray_caption.distributed.cluster import compat, resources
from ray_caption.distributed.cluster.elastic import ElasticPool
from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.runtime import keep_freed_memory
from ray_caption.distributed.cluster.shared_paths import check_shared
from ray_caption.distributed.cluster.sizing import Pool, size_inference, size_training
from ray_caption.distributed.train.driver_callbacks import driver_callbacks
from ray_caption.errors import TemporaryError
from ray_caption.progress import counted, log
from ray_caption.storage import files
from ray_caption.training.data.stores import InputStore
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.trainer import TrainerCallbacks, train_model
from ray_caption.training.topics.extractor import TopicResult, TopicTask, train_extractor

_LOSSES_WITHOUT_PROGRESS = 3
_WINDOWS_AHEAD_OF_A_GPU = 4


def train_on_cluster(
    task: TrainingTask, on_step: Callable[[int, int], None], on_epoch: Callable[[TrainingRun], None]
) -> None:
    """After a loss, what is left of the cluster goes on from the checkpoint. New nodes join after the epoch."""
    settings, images = task.run.train, len(task.training)
    elastic = ElasticPool(lambda nodes: size_training(nodes, min(settings.batch_size, images), settings.workers))
    pool, losses = None, Counter[str | None]()

    def announce(precision: str) -> None:
        assert pool is not None
        log.info("Training on %s with %s", pool.describe(precision), counted(images, "image"))

    def ask_for_pause() -> None:
        with suppress(OSError):
            files.write_bytes(files.join(task.folder, PAUSE_FILE), b"")

    while not TrainingRun.load(files.join(task.folder, RUN_FILE)).finished:
        # Workers that were asked for by number all start together. After a loss, the rest go on.
        pool = elastic.wait_for_pool(whole=settings.workers is not None and pool is None)
        check_shared(written=[task.folder])
        try:
            with elastic.watching(pool, ask_for_pause):
                train_on_pool(task, pool, TrainerCallbacks(announce, on_step, on_epoch))
        except TemporaryError:
            checkpoint = files.stat(files.join(task.folder, CHECKPOINT_FILE))
            version = checkpoint.version if checkpoint else None
            losses[version] += 1
            if losses[version] > _LOSSES_WITHOUT_PROGRESS:
                raise
            log.warning("A training worker was lost. The run goes on from its last checkpoint.")


def train_on_pool(task: TrainingTask, pool: Pool, report: TrainerCallbacks) -> bool:
    """Returns False if the cluster had no room for the workers."""
    shared_task = ray.put(task)
    with driver_callbacks(*report) as (start, step, epoch):

        def work(device: torch.device) -> None:
            train_in_worker(ray.get(shared_task), pool, device, TrainerCallbacks(start, step.throttled, epoch))

        return run_workers(work, pool, files.join(task.folder, "_ray"))


def train_in_worker(task: TrainingTask, pool: Pool, device: torch.device, report: TrainerCallbacks) -> None:
    torch.set_num_threads(pool.threads)
    keep_freed_memory()
    train_model(task, read_ahead, device, report)


def run_workers(work: Callable[[torch.device], None], pool: Pool, scratch: str) -> bool:
    """Run a function on each worker of one torch process group. Returns False if they found no room in a minute."""
    trainer = ray.train.torch.TorchTrainer(
        lambda: work(ray.train.torch.get_device()),
        scaling_config=ray.train.ScalingConfig(
            num_workers=pool.workers,
            use_gpu=pool.device == "cuda",
            resources_per_worker=pool.resources_each,
        ),
        # Ray resumes any run whose name repeats, whatever its settings. Our own checkpoint does the resuming.
        run_config=ray.train.RunConfig(
            name=secrets.token_hex(8),
            storage_path=as_storage_path(scratch),
            failure_config=ray.train.FailureConfig(controller_failure_limit=0),  # type: ignore[call-arg]
        ),
    )
    try:
        with translate_ray_errors(), _usual_ctrl_c():
            try:
                trainer.fit()
            except ray.train.ControllerError as error:
                if compat.found_no_room(error.controller_failure):
                    return False
                raise
        return True
    finally:
        with suppress(OSError):
            files.delete_folder(scratch)


def as_storage_path(folder: str) -> str:
    """Ray parses a remote path as a URI, so a space or an accent in it must be escaped."""
    return quote(folder, safe=":/") if files.is_remote(folder) else folder


@contextmanager
def _usual_ctrl_c() -> Iterator[None]:
    """On Ctrl-C, Ray Train ends its workers and exits as if it had failed. And it never gives the signal back."""
    before = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if stop.code in (0, 1):
            raise KeyboardInterrupt from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, before)


def train_extractor_on_cluster(task: TopicTask, on_progress: Callable[[int, int], None]) -> TopicResult:
    pool = ElasticPool(lambda nodes: size_inference(nodes, len(task.folds), workers=1)).wait_for_pool()
    check_shared(task.store.parts[:1])
    log.info("Learning %s on %s", counted(task.counts.shape[1], "topic word"), pool.describe("automatic precision"))
    with driver_callbacks(on_progress) as (sender,), resources.log_resource_shortages(pool), translate_ray_errors():

        @ray.remote(num_cpus=pool.cpus_each, num_gpus=pool.gpus_each)
        def learn(task: TopicTask) -> TopicResult:
            torch.set_num_threads(pool.threads)
            return train_extractor(task, torch.device(pool.device), sender.throttled)

        return ray.get(learn.remote(task))


def read_ahead(stores: Sequence[InputStore]) -> Iterator[NDArray[Any]]:
    """A WindowReader: tasks read the next windows into the object store while this one is in use.

    They run on the worker's own node and reserve nothing, so they can neither wait for room nor bring new nodes.
    """
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    read: Any = ray.remote(num_cpus=0)(lambda store: store.read())
    read = read.options(scheduling_strategy=here)
    # On a CPU the readers share the trainer's cores, and one keeps up.
    ahead = _WINDOWS_AHEAD_OF_A_GPU if torch.cuda.is_available() else 1
    coming = deque(read.remote(store) for store in stores[:ahead])
    for index in range(len(stores)):
        window = ray.get(coming.popleft())
        if index + ahead < len(stores):
            coming.append(read.remote(stores[index + ahead]))
        yield window
