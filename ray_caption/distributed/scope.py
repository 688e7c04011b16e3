"""How long a Ray that we started lives. Importing this does not import Ray, so a rerun with no work stays quick."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_scopes: list[ExitStack] = []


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
