"""Checking that the workers see the driver's local paths."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.errors import InputError
from ray_caption.storage import files

_PATIENCE_SECONDS = 60
_seen: set[tuple[str, str]] = set()


def check_shared(read: Sequence[str] = (), written: Sequence[str] = ()) -> None:
    """Ask each living worker node. A folder to write gets a fresh file, as a node may have a folder of that name."""
    connect()
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")]
    paths = [path for path in (*read, *written) if not files.is_remote(path)]
    if not (others := [node for node in others if any((node["NodeID"], path) not in _seen for path in paths)]):
        return
    with ExitStack() as markers, translate_ray_errors():
        probes = {path: markers.enter_context(_marker(path)) if path in written else path for path in paths}
        look: Any = ray.remote(num_cpus=0)(
            lambda: [path for path, probe in probes.items() if not os.path.exists(probe)]
        )
        asked = {
            look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(): node
            for node in others
        }
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_PATIENCE_SECONDS)[0]:
            with suppress(ray.exceptions.RayError):  # A node that has just died is no verdict.
                missing = ray.get(answer)
                if missing:
                    raise InputError(
                        f"The worker node {asked[answer]['NodeManagerAddress']} cannot see {missing[0]}. "
                        "Use s3://, or a mount that all nodes share."
                    )
                _seen.update((asked[answer]["NodeID"], path) for path in paths)


@contextmanager
def _marker(folder: str) -> Iterator[str]:
    path = files.join(folder, f"_seen-{secrets.token_hex(8)}")
    files.write_bytes(path, b"")
    try:
        yield path
    finally:
        files.delete(path)
