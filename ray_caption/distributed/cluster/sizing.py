"""Fitting work to a cluster. If workers left no room for the tasks that feed them, both would hang."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray_caption.batch.devices import ActorNeeds
from ray_caption.config.settings import ClusterSettings, TuneSettings
from ray_caption.errors import InputError, TemporaryError
from ray_caption.progress import counted

# Feeders reserve next to nothing, and workers a little less than their cores. Then neither can crowd the other out,
# not even on the last node of a cluster that has shrunk.
_WORKERS_SHARE, _FEEDERS_SHARE = 0.97, 0.005
_USUAL_NEEDS = ActorNeeds()
_MIN_IMAGES_PER_CORE = 8
_MIN_IMAGES_PER_GPU = 1000  # Less than that is done before the model has loaded on a second GPU.
_MIN_BATCH_PER_GPU = 64  # A smaller step does not fill a GPU, so sharing it would only add an exchange of gradients.
_CORES_PER_TRAINER = 8  # Threads share one model, while workers must each update a copy and exchange gradients.


class Node(NamedTuple):
    cpus: float
    gpus: float
    memory: float


class Capacity(NamedTuple):
    """Ordered: any GPU counts for more than all CPUs."""

    gpus: int
    cpus: float


@dataclass(frozen=True)
class Pool:
    """Some equal workers, and the tasks that feed them."""

    workers: int
    gpus_each: float
    cpus_each: float
    threads: int
    feeders: int
    feeder_cpus: float

    @property
    def device(self) -> str:
        return "cuda" if self.gpus_each else "cpu"

    @property
    def resources_each(self) -> dict[str, float]:
        return {"GPU": self.gpus_each} if self.gpus_each else {"CPU": self.cpus_each}

    def describe(self, precision: str) -> str:
        return f"{'GPU' if self.gpus_each else 'CPU'}, {precision}, {counted(self.workers, 'worker')}"


def size_inference(nodes: Sequence[Node], images: int, workers: int | None, needs: ActorNeeds = _USUAL_NEEDS) -> Pool:
    """Actors may share a GPU."""
    workers = workers or _default_workers(nodes, images, _MIN_IMAGES_PER_GPU, needs)
    if needs.max_workers is None:
        return _pool(nodes, workers)
    pool = _pool(nodes, min(workers, needs.max_workers))
    return replace(pool, cpus_each=min(pool.cpus_each, _WORKERS_SHARE), threads=1)


def size_training(nodes: Sequence[Node], batch_size: int, workers: int | None) -> Pool:
    gpus = capacity(nodes).gpus
    most = gpus or sum(math.ceil(node.cpus / _CORES_PER_TRAINER) for node in nodes)
    workers = workers or max(1, min(most, _default_workers(nodes, batch_size, _MIN_BATCH_PER_GPU)))
    if 0 < gpus < workers:
        raise InputError(
            f"{workers} training workers need a GPU each, and the cluster has {gpus} for this job. "
            f"Use `workers={gpus}`, or raise cluster.gpus if an autoscaler can add more."
        )
    if workers > batch_size:
        raise InputError(f"{workers} workers cannot share a step of {counted(batch_size, 'image')}. Use fewer workers.")
    return _pool(nodes, workers)


def size_search(nodes: Sequence[Node], settings: TuneSettings, trials: float) -> Pool:
    """The workers of all the trials that run side by side."""
    gpus, each = capacity(nodes).gpus, settings.workers
    if 0 < gpus < each:
        raise InputError(
            f"A trial's {each} workers need a GPU each, and the cluster has {gpus} for this job. "
            "Lower tune.workers, or raise cluster.gpus if an autoscaler can add more."
        )
    room = gpus * int(1 / settings.gpu_share) or _default_workers(nodes, sys.maxsize, 1)
    pool = _pool(nodes, each * max(1, int(min(settings.at_once or room // each, trials))))
    return replace(pool, gpus_each=_round_down(settings.gpu_share)) if gpus else pool


def capacity(nodes: Sequence[Node]) -> Capacity:
    return Capacity(sum(int(node.gpus) for node in nodes), sum(node.cpus for node in nodes))


def within(nodes: Sequence[Node], limits: ClusterSettings) -> list[Node]:
    """The part of each node that a job may use. GPU nodes come first, as their own cores are the nearest."""
    gpus_left, cpus_left = (math.inf if limit is None else limit for limit in (limits.gpus, limits.cpus))
    parts = []
    for node in sorted(nodes, key=lambda node: (node.gpus, node.cpus), reverse=True):
        parts.append(Node(min(node.cpus, cpus_left), min(node.gpus, gpus_left), node.memory))
        gpus_left -= parts[-1].gpus
        cpus_left -= parts[-1].cpus
    return parts


def grown_to(nodes: Sequence[Node], limits: ClusterSettings) -> list[Node]:
    """The nodes, and made-up ones for the rest of the limits. An autoscaler does not tell a job what it has."""
    gpus, cpus = capacity(nodes)
    gpu_nodes = [Node(1, 1, math.inf)] * max(0, (limits.gpus or 0) - gpus)
    cpu_nodes = [Node(1, 0, math.inf)] * max(0, (limits.cpus or 0) - int(cpus) - len(gpu_nodes))
    return within([*nodes, *gpu_nodes, *cpu_nodes], limits)


def room_for(pool: Pool, nodes: Sequence[Node]) -> int:
    """How many workers like the pool's these nodes hold."""
    if pool.gpus_each:
        return capacity(nodes).gpus * int(1 / pool.gpus_each)
    return sum(int(node.cpus / pool.cpus_each) for node in nodes)


def shrink(pool: Pool, nodes: Sequence[Node]) -> Pool | None:
    """As much of the pool as these nodes hold. None without the pool's kind of device."""
    gpus, cpus = capacity(nodes)
    if cpus < 1 or (pool.gpus_each and not gpus):
        return None
    workers = min(pool.workers, room_for(pool, nodes))
    if not workers:
        return _pool(nodes, 1)
    return replace(pool, workers=workers, feeders=int(cpus) if pool.gpus_each else workers)


def _default_workers(
    nodes: Sequence[Node], images: int, min_images_per_gpu: int, needs: ActorNeeds = _USUAL_NEEDS
) -> int:
    gpus = capacity(nodes).gpus
    if gpus:
        return max(1, min(gpus, images // min_images_per_gpu))
    cores = sum(int(min(node.cpus, needs.cores * node.memory / needs.memory)) for node in nodes)
    return max(1, min(cores // needs.cores, images // _MIN_IMAGES_PER_CORE))


def _pool(nodes: Sequence[Node], workers: int) -> Pool:
    gpus, cpus = capacity(nodes)
    if cpus < 1:
        raise TemporaryError("The Ray cluster has no CPUs for tasks. Add a worker node, and run this again.")
    if gpus:
        # A GPU worker's own thread is light. The cores go to decoding.
        gpus_each = _round_down(1 / math.ceil(workers / gpus))
        return Pool(workers, gpus_each, 0, 1, feeders=int(cpus), feeder_cpus=min(1, max(node.cpus for node in nodes)))

    def room(cpus_each: float) -> int:
        return sum(int(node.cpus / cpus_each) for node in nodes)

    threads = max((n for n in range(1, int(max(node.cpus for node in nodes)) + 1) if room(n) >= workers), default=1)
    share = float(threads)
    while room(share) < workers:
        share /= 2
    feeder_cpus = _round_down(min(share, 1) * _FEEDERS_SHARE)
    return Pool(workers, 0, _round_down(share * _WORKERS_SHARE), threads, feeders=workers, feeder_cpus=feeder_cpus)


def _round_down(amount: float) -> float:
    return max(1, math.floor(amount * 10_000)) / 10_000  # Ray counts in ten-thousandths.
