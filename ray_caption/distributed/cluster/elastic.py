"""Keeping a pool of workers fitted to a cluster that grows and shrinks."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from ray_caption.distributed.cluster import resources
from ray_caption.distributed.cluster.scope import current_limits
from ray_caption.distributed.cluster.sizing import Node, Pool, capacity, room_for, shrink
from ray_caption.progress import counted, log

_POLL_SECONDS, _SECONDS_BETWEEN_LINES = 1, 60
# Nodes arrive in bunches, a lost one may be replaced, and a job that ends sooner is worth no new machine.
_SETTLING_SECONDS = 20
_LARGE_GROWTH, _SECONDS_BEFORE_SMALL_GROWTH = 1.25, 300
_HUNGRY_SHARE = 0.25
_MAX_REQUESTS = 256


class ElasticPool:
    """Work is sized for the largest cluster that was seen or is allowed, and then cut down to the living nodes."""

    def __init__(self, fit: Callable[[Sequence[Node]], Pool]) -> None:
        self._fit, self._limits = fit, current_limits()
        self._largest: Sequence[Node] = resources.reach()

    @property
    def wanted(self) -> Pool:
        return self._fit(self._largest)

    def wait_for_pool(self, whole: bool = False) -> Pool:
        """Wait until one worker has room, or with `whole` until all have."""
        pool = self._wait_for_nodes(whole)
        resources.wait_for_release(pool)
        return pool

    def _wait_for_nodes(self, whole: bool) -> Pool:
        with ExitStack() as requests:
            told = None
            while True:
                pool = self._fitted()
                if pool and not (whole and pool.workers < self.wanted.workers):
                    return pool
                kind = "GPU" if capacity(self._largest).gpus else "CPU"
                count = self.wanted.workers if whole and capacity(self._largest).cpus else 1
                if told is None:
                    requests.enter_context(_requesting(self.wanted.resources_each if count > 1 else {kind: 1}, count))
                if told is None or time.monotonic() - told >= _SECONDS_BETWEEN_LINES:
                    need = f"nodes for {counted(count, f'{kind} worker')}" if count > 1 else f"a node with a {kind}"
                    log.info("Waiting for %s: the cluster has room for %d now.", need, pool.workers if pool else 0)
                    told = time.monotonic()
                time.sleep(_POLL_SECONDS)

    @contextmanager
    def watching(self, pool: Pool, on_change: Callable[[], None]) -> Iterator[None]:
        """Ask the autoscaler for the workers that `pool` lacks, and call `on_change` when another pool is due."""
        stop = threading.Event()

        def watch() -> None:
            started = fitting = time.monotonic()
            with ExitStack() as requests:
                missing = self.wanted.workers - pool.workers
                while not stop.wait(_POLL_SECONDS):
                    now = time.monotonic()
                    if missing and now - started >= _SETTLING_SECONDS:
                        requests.enter_context(_requesting(self.wanted.resources_each, missing))
                        missing = 0
                    patience = self._seconds_before_restart(pool)
                    if patience == math.inf:
                        fitting = now
                    elif now - fitting >= patience:
                        on_change()
                        stop.wait()  # Training goes on to the epoch's end, and the new nodes must not idle away.

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            with resources.log_resource_shortages(pool):
                yield
        finally:
            stop.set()
            thread.join()

    def _fitted(self) -> Pool | None:
        living = resources.nodes(self._limits)
        self._largest = max(self._largest, living, key=capacity)
        return shrink(self.wanted, living) if capacity(self._largest).cpus >= 1 else None

    def _seconds_before_restart(self, pool: Pool) -> float:
        """A restart reloads every model, so a small gain waits for more nodes to join it."""
        better = self._fitted()
        if better is None or better.device != pool.device:
            return _SETTLING_SECONDS
        has_shrunk = room_for(pool, resources.nodes(self._limits)) < pool.workers
        growth = max(better.workers / pool.workers, better.feeders / pool.feeders)
        if has_shrunk or growth >= _LARGE_GROWTH or pool.workers < better.workers == self.wanted.workers:
            return _SETTLING_SECONDS
        return _SECONDS_BEFORE_SMALL_GROWTH if growth > 1 else math.inf


class LoaderDemand:
    """How many CPUs a pool of GPU actors needs for decoding, judged by how long the actors wait for pixels."""

    def __init__(self, pool: Pool, max_cpus: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._pool, self._clock = pool, clock
        self._more_cpus = min(2 * pool.feeders, max_cpus) if pool.gpus_each and max_cpus else 0
        self._since: float | None = None
        self._busy_seconds, self._is_hungry = 0.0, False

    def add(self, busy_seconds: float) -> None:
        """Count one block. The time before the first is start-up, and says nothing."""
        now = self._clock()
        if self._since is None:
            self._since = now
            return
        self._busy_seconds += busy_seconds
        if now - self._since >= _SETTLING_SECONDS:
            busy_share = self._busy_seconds / (self._pool.workers * (now - self._since))
            self._is_hungry = 1 - busy_share > _HUNGRY_SHARE
            self._since, self._busy_seconds = now, 0.0

    def cpus(self) -> int:
        """The CPUs that the cluster should have in all, or 0 if the actors are fed."""
        return self._more_cpus if self._is_hungry else 0


@contextmanager
def _requesting(resources: dict[str, float], workers: int) -> Iterator[None]:
    """Empty placement groups. While they wait the autoscaler adds nodes, and then they keep those from idling away."""
    groups = [placement_group([resources]) for _ in range(min(workers, _MAX_REQUESTS))]
    try:
        yield
    finally:
        for group in groups if ray.is_initialized() else []:
            remove_placement_group(group)
