"""Connecting to Ray, and turning its failures into ours."""

import logging
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import ray.data
from ray import exceptions

from ray_caption.distributed.private_cluster import loopback_only, no_cloud_probe
from ray_caption.distributed.scope import names_a_cluster, on_scope_exit
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import log

_LOST = (
    exceptions.ObjectLostError,
    exceptions.RayActorError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
    exceptions.ActorUnschedulableError,
)
_INNER = ("cause", "health_check_failure", "controller_failure")
_PEER_GONE = re.compile("(closed|reset) by peer|ncclRemoteError")


def connect() -> None:
    """Use the Ray that this program started, else the cluster in RAY_ADDRESS, else a private one."""
    if ray.is_initialized():
        return
    verbose = log.isEnabledFor(logging.DEBUG)
    with ExitStack() as stack:
        options: dict[str, Any] = {
            "log_to_driver": verbose,
            "logging_level": logging.INFO if verbose else logging.ERROR,
        }
        if names_a_cluster():
            if "://" in (address := os.environ["RAY_ADDRESS"]):
                raise InputError(f"RAY_ADDRESS must be a cluster's HOST:PORT or auto, not {address}.")
            stack.callback(ray.shutdown)
            ray.init(address, **options)
        else:
            stack.enter_context(loopback_only())
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-caption-home-"))
            stack.callback(ray.shutdown)
            with no_cloud_probe(home) as real_home:
                ray.init("local", include_dashboard=False, runtime_env={"env_vars": real_home}, **options)
        if threading.current_thread() is threading.main_thread():
            # Ray's own handler prints a native stack trace, though a spot machine's SIGTERM is no crash.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        if not verbose:
            stack.enter_context(_chatter_to(log_path()))
        on_scope_exit(stack.pop_all())


def log_path() -> str:
    node = ray._private.worker._global_node
    return os.path.join(node.get_logs_dir_path() if node else tempfile.gettempdir(), "ray-caption.log")


@contextmanager
def _chatter_to(path: str) -> Iterator[None]:
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.setLevel(logging.INFO)
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.train", "ray.tune")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    # Ray prints what it hears of dead workers and nodes itself, even with log_to_driver off.
    worker: Any = ray._private.worker
    print_event = worker.print_to_stdstream
    worker.print_to_stdstream = lambda event, **_: loggers[0].error("%s", "\n".join(event["lines"]))
    try:
        with _native_errors_to(path):
            yield
    finally:
        worker.print_to_stdstream = print_event
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        handler.close()


@contextmanager
def _native_errors_to(path: str) -> Iterator[None]:
    """Ray's C++ writes to descriptor 2. It can be diverted where Python's messages go another way, as in the CLI."""
    if sys.stderr is sys.__stderr__:
        yield
        return
    before = os.dup(2)
    with open(path, "ab") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)


def quiet_context(dataset: ray.data.Dataset) -> ray.data.DataContext:
    """A dataset's own settings, with Ray's progress bars off."""
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    return context


def _causes(error: BaseException | None, depth: int = 20) -> Iterator[BaseException]:
    """Outermost first. When one training worker dies, the others fail too, so all of them are looked at."""
    if error is not None and depth:
        yield error
        inner = [*getattr(error, "worker_failures", {}).values(), *(getattr(error, name, None) for name in _INNER)]
        for cause in [each for each in inner if each is not None] or [error.__cause__]:
            yield from _causes(cause, depth - 1)


def _is_loss(error: BaseException) -> bool:
    """gloo tells of a vanished peer with a plain RuntimeError."""
    return (
        isinstance(error, _LOST)
        or type(error).__name__ == "WorkerGroupStartupFailedError"
        or (isinstance(error, RuntimeError) and bool(_PEER_GONE.search(str(error))))
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a worker's own error as it was raised there, and a lost worker as a TemporaryError."""
    try:
        yield
    except RayCaptionError as error:
        if not isinstance(error, exceptions.RayError):
            raise
        raise list(_causes(error))[1] from None
    except Exception as error:
        causes = list(_causes(error))
        if ours := [cause for cause in causes if isinstance(cause, RayCaptionError | OSError)]:
            raise ours[-1] from error
        last_line = (str(causes[-1]).strip().splitlines() or [""])[-1]
        if any(map(_is_loss, causes)):
            raise TemporaryError(
                f"A Ray worker or node was lost ({type(causes[-1]).__name__}); a rerun resumes."
            ) from error
        raise RayCaptionError(
            f"A Ray worker failed with {type(causes[-1]).__name__}: {last_line} "
            f"The logs are in {os.path.dirname(log_path())}; --verbose shows them."
        ) from error
