"""Turning Ray's failures into ours."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ray import exceptions

from ray_caption.distributed.cluster import compat
from ray_caption.distributed.cluster.ray_logging import log_path
from ray_caption.errors import RayCaptionError, TemporaryError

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
_EXIT_DETAIL = re.compile(r"Worker exit detail: (.*?)(?:\. |\.?$)", re.MULTILINE)
_PEER_GONE = re.compile("(closed|reset) by peer|ncclRemoteError")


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
        or compat.died_while_starting(error)
        or (isinstance(error, RuntimeError) and bool(_PEER_GONE.search(str(error))))
    )


@contextmanager
def translate_ray_errors() -> Iterator[None]:
    """Raise a worker's own error as it was raised there, and a lost worker as a TemporaryError."""
    try:
        yield
    except RayCaptionError as error:
        if not isinstance(error, exceptions.RayError):
            raise
        raise list(_causes(error))[1] from None
    except Exception as error:
        causes = list(_causes(error))
        ours = [cause for cause in causes if isinstance(cause, RayCaptionError | OSError)]
        if ours:
            raise ours[-1] from error
        last_line = (str(causes[-1]).strip().splitlines() or [""])[-1]
        losses = list(filter(_is_loss, causes))
        if losses:
            detail = _EXIT_DETAIL.search(str(losses[-1]))
            cause = type(losses[-1]).__name__ + (f": {detail[1]}" if detail else "")
            raise TemporaryError(f"A Ray worker or node was lost ({cause}); a rerun resumes.") from error
        raise RayCaptionError(
            f"A Ray worker failed with {type(causes[-1]).__name__}: {last_line} "
            f"The logs are in {os.path.dirname(log_path())}."
        ) from error
