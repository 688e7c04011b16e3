"""Calls from a worker to a function in the driver, for progress."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_caption.errors import RayCaptionError

_POLL_SECONDS = 0.5


@ray.remote(num_cpus=0)
class _Mailbox:
    def __init__(self) -> None:
        self._calls: list[tuple[int, tuple[Any, ...]]] = []

    def put(self, function: int, arguments: tuple[Any, ...]) -> None:
        self._calls.append((function, arguments))

    def take(self) -> list[tuple[int, tuple[Any, ...]]]:
        calls, self._calls = self._calls, []
        return calls


class RemoteCallback:
    """Stands in for a driver's function in a worker."""

    def __init__(self, mailbox: Any, function: int) -> None:
        self._mailbox, self._function = mailbox, function
        self._last_sent = 0.0

    def __call__(self, *arguments: Any) -> None:
        ray.get(self._mailbox.put.remote(self._function, arguments))

    def throttled(self, *arguments: Any) -> None:
        """Drop calls that follow closely on the last."""
        if time.monotonic() - self._last_sent >= _POLL_SECONDS:
            self._last_sent = time.monotonic()
            self._mailbox.put.remote(self._function, arguments)


@contextmanager
def driver_callbacks(*functions: Callable[..., None]) -> Iterator[list[RemoteCallback]]:
    """If one of the functions raises, the work is interrupted as by Ctrl-C, and that error is raised in its place."""
    errors: list[RayCaptionError] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    beside_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    mailbox = _Mailbox.options(scheduling_strategy=beside_driver).remote()  # type: ignore[attr-defined]
    stop = threading.Event()

    def call(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        try:
            with suppress(OSError):  # An outage is for the work itself to report.
                function(*arguments)
        except RayCaptionError as error:
            errors.append(error)
            if len(errors) == 1 and in_main_thread and not stop.is_set():
                signal.raise_signal(signal.SIGINT)

    def deliver() -> None:
        stopping = False
        with suppress(ray.exceptions.RayError):  # The work itself reports what went wrong.
            while not stopping:
                stopping = stop.wait(_POLL_SECONDS)
                for function, arguments in ray.get(mailbox.take.remote()):
                    call(functions[function], arguments)

    thread = threading.Thread(target=deliver, daemon=True)
    thread.start()
    try:
        yield [RemoteCallback(mailbox, index) for index in range(len(functions))]
    finally:
        stop.set()
        thread.join(timeout=10)
        ray.kill(mailbox)
        if errors:
            raise errors[0]
