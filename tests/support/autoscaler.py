"""Ray's real autoscaler on this machine. Its nodes are local processes, and their GPUs are only numbers."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from cluster.local import free_port, own_ray_folder
from ray_caption.distributed.cluster.private_cluster import loopback_only, no_cloud_probe
from tests.support.running import wait_for

STORE_BYTES = 200 * 2**20
GROUPS = {"gpu": {"CPU": 1, "GPU": 1}, "cpu": {"CPU": 1}}
MAX_NODES_EACH = 4


class Autoscaled:
    def __init__(self, head, address):
        self.head, self.address = head, address

    def nodes(self, group):
        """The raylets of one group that are running now."""
        found = []
        for process in self.head.children(recursive=True):
            with suppress(psutil.Error):
                if process.name() == "raylet" and process.environ().get("RAY_NODE_TYPE_NAME") == group:
                    found.append(process)
        return found


def launcher_file(address):
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    flags = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
    groups = {
        name: {
            "resources": own | {"object_store_memory": STORE_BYTES},
            "node_config": {},
            "max_workers": MAX_NODES_EACH,
        }
        for name, own in GROUPS.items()
    }
    return {
        "cluster_name": "test",
        "max_workers": len(GROUPS) * MAX_NODES_EACH,
        "idle_timeout_minutes": 0.4,
        "provider": {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": FAKE_HEAD_NODE_ID,
            **dict.fromkeys(flags, True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": groups | {"ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0}},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in commands},
    }


@contextmanager
def autoscaled_cluster(folder):
    """A head without CPUs, and no worker yet."""
    port = free_port()
    (folder / "cluster.yaml").write_text(yaml.safe_dump(launcher_file(f"127.0.0.1:{port}")))
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=0", f"--port={port}"]
    command += ["--node-ip-address=127.0.0.1", f"--autoscaling-config={folder / 'cluster.yaml'}"]
    command += ["--include-dashboard=false", f"--object-store-memory={STORE_BYTES}", "--disable-usage-stats"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += ["--include-log-monitor=false"]
    variables = {
        **dict.fromkeys(["RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1"),
        **dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID),
    }
    with loopback_only(), own_ray_folder(), open(log := folder / "head.log", "w") as file:
        with no_cloud_probe(str(folder)):
            inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
            head = psutil.Popen(command, env=inherited | variables, stdout=file, stderr=subprocess.STDOUT)
        try:
            wait_for(lambda: head.poll() is not None or "Ray runtime started" in log.read_text())
            assert head.poll() is None, log.read_text()
            yield Autoscaled(head, f"127.0.0.1:{port}")
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*head.children(recursive=True), head]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            head.wait(30)
