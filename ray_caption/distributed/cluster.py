"""What the cluster has, and plain tasks on it."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_caption.distributed.runtime import connect, plain_errors
from ray_caption.distributed.sizing import Node, Pool
from ray_caption.progress import log

Item = TypeVar("Item")
Result = TypeVar("Result")


def nodes() -> list[Node]:
    connect()
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(*(node.get(name, 0) for name in ("CPU", "GPU", "memory"))) for node in resources]


def warn_if_busy(pool: Pool) -> None:
    """Ray queues work without a word when other jobs hold what it needs."""
    free = ray.available_resources()
    needed = {"CPU": pool.workers * pool.cpus_each + pool.feeder_cpus, "GPU": pool.workers * pool.gpus_each}
    for name, amount in needed.items():
        if free.get(name, 0) < amount:
            log.info("Waiting for %ss: %g needed, %g free on the cluster", name, amount, free.get(name, 0))


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, across the cluster, and only a little ahead of the reader."""
    ahead = 2 * max(1, int(sum(node.cpus for node in nodes())))
    task: Any = ray.remote(num_cpus=1, max_retries=-1)(lambda item: function(item))
    waiting: deque[Any] = deque()
    with plain_errors():
        for item in items:
            waiting.append(task.remote(item))
            if len(waiting) >= ahead:
                yield ray.get(waiting.popleft())
        while waiting:
            yield ray.get(waiting.popleft())


def beside_driver() -> NodeAffinitySchedulingStrategy:
    """For helper actors, which must not go down with a spot machine."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)


@ray.remote(num_cpus=0)
class _Shelf:
    def put(self, references: list[Any]) -> None:
        self._references = references

    def take(self) -> list[Any]:
        return self._references


@contextmanager
def on_shelf(value: Any) -> Iterator[str]:
    """Share a large value under a name. Ray warns against references among a restartable actor's arguments."""
    name = f"ray-caption-{secrets.token_hex(8)}"
    shelf = _Shelf.options(name=name, scheduling_strategy=beside_driver()).remote()  # type: ignore[attr-defined]
    try:
        ray.get(shelf.put.remote([ray.put(value)]))
        yield name
    finally:
        ray.kill(shelf)


def take_from_shelf(name: str) -> Any:
    references: list[Any] = ray.get(ray.get_actor(name).take.remote())
    return ray.get(references[0])
