"""How long a job's Ray lives, and how much of a cluster it may use.

Importing this does not import Ray, so a rerun with no work stays quick.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NoReturn

from ray_caption.config.parsing import parse
from ray_caption.config.settings import ClusterSettings
from ray_caption.errors import InputError

_scopes: list[ExitStack] = []
terminated = threading.Event()
"""Set once SIGTERM has come. Ray Train and Tune swallow the exit, so the program looks here as it ends."""
_of_the_job: ContextVar[ClusterSettings | None] = ContextVar("cluster", default=None)


def exit_on_sigterm(number: int, frame: object) -> NoReturn:
    """A spot machine's SIGTERM is no crash. Ray's own handler would print a native stack trace."""
    terminated.set()
    sys.exit(128 + number)


@contextmanager
def ray_scope() -> Iterator[None]:
    """A Ray started inside this block ends with it, or with the outermost such block."""
    with ExitStack() as stack:
        _scopes.append(stack)
        try:
            yield
        finally:
            _scopes.pop()


def names_a_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def on_scope_exit(cleanup: ExitStack) -> None:
    _scopes[0].push(cleanup)


@contextmanager
def limited_to(settings: ClusterSettings) -> Iterator[None]:
    """Stages inside this block keep to a job file's `cluster` section."""
    token = _of_the_job.set(settings)
    try:
        yield
    finally:
        _of_the_job.reset(token)


def current_limits() -> ClusterSettings:
    """The job file's limits. One that it does not give comes from the environment."""
    given = (_of_the_job.get() or ClusterSettings()).given()
    variables = {name: f"RAY_CAPTION_{name.upper()}" for name in ClusterSettings.model_fields if name not in given}
    defaults = {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}
    try:
        return parse(ClusterSettings, defaults | given)
    except InputError as error:
        raise InputError(f"Check {' and '.join(variables[name] for name in defaults)}. {error}") from None
