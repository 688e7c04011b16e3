"""What the cluster has, and plain tasks on it."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray

from ray_caption.config.settings import ClusterSettings
from ray_caption.distributed.cluster.gpus import own_gpus_work
from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.distributed.cluster.scope import current_limits, names_a_cluster
from ray_caption.distributed.cluster.sizing import Node, Pool, capacity, grown_to, within
from ray_caption.progress import log

_POLL_SECONDS, _RELEASE_SECONDS = 60, 10
MAX_RETRIES = 5
"""Of a task whose worker died. Spot machines need a few, and a task that kills its worker must not go on for ever."""

Item = TypeVar("Item")
Result = TypeVar("Result")


def nodes(limits: ClusterSettings | None = None) -> list[Node]:
    """The living nodes, cut down to the job's limits. A lone machine whose GPU is of no use counts as having none."""
    connect()
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    living = [Node(*(node.get(name, 0) for name in ("CPU", "GPU", "memory"))) for node in resources]
    allowed = within(living, limits or current_limits())
    is_this_machine = len(living) == 1 and not names_a_cluster()
    if is_this_machine and allowed[0].gpus and not own_gpus_work():
        return [allowed[0]._replace(gpus=0)]
    return allowed


def reach() -> list[Node]:
    """The nodes that the job may come to have. A private Ray cannot grow."""
    return grown_to(nodes(), current_limits()) if names_a_cluster() else nodes()


def wait_for_release(pool: Pool) -> None:
    """The last pool's workers take a moment to end. New ones that queued behind them would bring needless nodes."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    ((name, each),) = pool.resources_each.items()
    while names_a_cluster() and time.monotonic() < deadline:
        if ray.available_resources().get(name, 0) >= pool.workers * each:
            return
        time.sleep(0.2)


@contextmanager
def log_resource_shortages(pool: Pool) -> Iterator[None]:
    """Say so whenever the cluster lacks what the pool needs. Ray would queue the work without a word."""
    needed = {"CPU": pool.workers * pool.cpus_each + pool.feeder_cpus, "GPU": pool.workers * pool.gpus_each}
    stop = threading.Event()

    def tell(resources: dict[str, float], state: str) -> None:
        for name, amount in needed.items():
            if resources.get(name, 0) < amount:
                figures = f"{math.ceil(amount)} wanted, {int(resources.get(name, 0))} {state}"
                log.info("Short of %ss: %s. Workers that do not fit will wait.", name, figures)

    def watch() -> None:
        while not stop.wait(_POLL_SECONDS):
            tell(ray.cluster_resources(), "left on the cluster")

    tell(ray.available_resources(), "free")
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, across the cluster. Tasks that wait for a core make an autoscaler add nodes, up to the limit."""
    ahead = max(1, int(capacity(reach()).cpus))
    task: Any = ray.remote(num_cpus=1, max_retries=MAX_RETRIES)(lambda item: function(item))
    waiting: deque[Any] = deque()
    with translate_ray_errors():
        for item in items:
            waiting.append(task.remote(item))
            if len(waiting) >= ahead:
                yield ray.get(waiting.popleft())
        while waiting:
            yield ray.get(waiting.popleft())
