"""Where a stage's heavy work runs. A stage is handed an executor, and never starts Ray itself.

Ray and torch take seconds to import, so each method imports what it needs. A rerun with nothing to do imports neither.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import pyarrow as pa

from ray_caption.batch.job import ImageExecutor
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import ImageWork
from ray_caption.distributed import in_process
from ray_caption.distributed.cluster.scope import names_a_cluster
from ray_caption.distributed.cluster.sizing import Pool
from ray_caption.storage import files

if TYPE_CHECKING:
    from ray_caption.artifacts.training_run import TrainingRun
    from ray_caption.training.data.task import TrainingTask
    from ray_caption.training.topics.extractor import TopicResult, TopicTask

Item = TypeVar("Item")
Result = TypeVar("Result")
OnStep = Callable[[int, int], None]
"""Takes the steps done and the steps in all."""
OnEpoch = Callable[["TrainingRun"], None]


class Executor(ImageExecutor, Protocol):
    """Runs the work that needs many cores or a GPU. The driver keeps the planning and the writing."""

    def device(self) -> str:
        """Whether the work will run on "cuda" or on "cpu"."""

    def check_paths(self, read: Sequence[str], written: Sequence[str]) -> None:
        """Raise InputError for a path that the workers cannot see."""

    def pool_for(self, work: ImageWork, images: int) -> Pool:
        """The workers that `process_images` would use for so many images."""

    def train_extractor(self, task: "TopicTask", on_step: OnStep) -> "TopicResult":
        """Make a topic extractor, and give every image its topics."""

    def train(self, task: "TrainingTask", on_step: OnStep, on_epoch: OnEpoch) -> None:
        """Train one phase to its end, from its checkpoint if it has one."""

    def call(self, function: Callable[[], Result]) -> Result:
        """Run one heavy function."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in `map`."""


class RayExecutor(Executor):
    """On the cluster in RAY_ADDRESS, else on a private Ray. It connects when there first is enough work."""

    def device(self) -> str:
        if not in_process.has_ray():
            return "cuda" if in_process.this_machine().gpus else "cpu"
        from ray_caption.distributed.cluster.resources import reach

        return "cuda" if any(node.gpus for node in reach()) else "cpu"

    def check_paths(self, read: Sequence[str], written: Sequence[str]) -> None:
        if names_a_cluster() and not all(map(files.is_remote, [*read, *written])):
            from ray_caption.distributed.cluster.shared_paths import check_shared

            check_shared(read, written)

    def process_images(self, work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
        # A dry run has no folder. Its sample is small, but it must time the workers of the whole job.
        if in_process.begins_here(work, plan.count_pending() if work.folder else math.inf):
            needs_ray = yield from in_process.process_until_ray_pays(work, plan)
            if not needs_ray:
                return
        from ray_caption.distributed.data.batch_job import process_images

        yield from process_images(work, plan)

    def pool_for(self, work: ImageWork, images: int) -> Pool:
        if in_process.begins_here(work):
            return in_process.pool_for(work, images)
        from ray_caption.distributed.data.batch_job import pool_for

        return pool_for(work, images)

    def train_extractor(self, task: "TopicTask", on_step: OnStep) -> "TopicResult":
        if not in_process.has_ray():  # It is one worker's job, so a private Ray would add only its start.
            return in_process.train_extractor(task, on_step)
        from ray_caption.distributed.train.training import train_extractor_on_cluster

        return train_extractor_on_cluster(task, on_step)

    def train(self, task: "TrainingTask", on_step: OnStep, on_epoch: OnEpoch) -> None:
        from ray_caption.distributed.train.training import train_on_cluster

        train_on_cluster(task, on_step, on_epoch)

    def call(self, function: Callable[[], Result]) -> Result:
        if not names_a_cluster():  # A private Ray is not worth starting for one call.
            return function()
        return next(self.map(lambda call: call(), [function]))

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        from ray_caption.distributed.cluster.resources import map_in_order

        return map_in_order(function, items)


class LocalExecutor(Executor):
    """In this process, on the CPU and without Ray. It stores what a RayExecutor with one worker would."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def device(self) -> str:
        return "cpu"

    def check_paths(self, read: Sequence[str], written: Sequence[str]) -> None:
        """This process sees its own paths."""

    def process_images(self, work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
        return in_process.process_images(work, plan, self.pool_for(work, plan.count_pending()))

    def pool_for(self, work: ImageWork, images: int) -> Pool:
        return Pool(workers=1, gpus_each=0, cpus_each=self._threads, threads=self._threads, feeders=1, feeder_cpus=0)

    def train_extractor(self, task: "TopicTask", on_step: OnStep) -> "TopicResult":
        import torch

        from ray_caption.training.topics.extractor import train_extractor

        return train_extractor(task, torch.device("cpu"), on_step)

    def train(self, task: "TrainingTask", on_step: OnStep, on_epoch: OnEpoch) -> None:
        import torch

        from ray_caption.training.data.windows import read_in_process
        from ray_caption.training.loop.trainer import TrainerCallbacks, train_model

        callbacks = TrainerCallbacks(lambda precision: None, on_step, on_epoch)
        train_model(task, read_in_process, torch.device("cpu"), callbacks)

    def call(self, function: Callable[[], Result]) -> Result:
        return function()

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)
