"""The environment of a Ray that stays on this machine."""

import os
import secrets
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ray_caption.distributed.cluster import compat

# Ray reads its token once a process, so every private Ray of this process gets the same one.
_TOKEN = secrets.token_hex(32)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def loopback_only() -> Iterator[None]:
    """For as long as a private Ray runs: it listens on loopback, needs a token, and reports to nobody."""
    values = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite the name, this is what keeps Linux on 127.0.0.1 too.
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # By default Ray ends a loader that has idled for a second, and the next one spends longer on its imports.
        "RAY_idle_worker_killing_time_threshold_ms": "60000",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
    }
    with environment(values), compat.single_node_mode():
        yield


@contextmanager
def no_cloud_probe(home: str) -> Iterator[dict[str, str]]:
    """While a head node starts. Yields the variables that give workers the real home back.

    Ray asks three cloud metadata addresses where it runs, unless `~/ray_bootstrap_config.yaml` exists. The user's own
    home is not ours to write to, so the head gets another.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    real = {"HOME": str(Path.home())}
    # Packages installed with `pip --user` are found through the home.
    with environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        yield real
