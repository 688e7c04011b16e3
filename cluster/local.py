"""A head, two worker nodes and MinIO on this machine, to rehearse `submit`. All of it listens on loopback.

eval "$(python cluster/local.py start)"
python cluster/local.py stop
"""

import argparse
import fcntl
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ray.cluster_utils import Cluster

from ray_caption.distributed.cluster.private_cluster import environment, loopback_only, no_cloud_probe
from ray_caption.storage import s3

BUCKET = "rehearsal"
NODE = {"num_cpus": 1, "object_store_memory": 400 * 2**20}
PATIENCE_SECONDS = 180


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def own_ray_folder() -> Iterator[str]:
    """A submitted job joins the cluster that last wrote to Ray's folder, so clusters on one machine cannot share it."""
    # Under /tmp, as the path of a socket must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        environment({"RAY_TMPDIR": folder}),
    ):
        yield folder


@contextmanager
def ray_nodes(workers: int = 2, dashboard: bool = True) -> Iterator[Cluster]:
    """Like a real cluster, it has a head without CPUs, and asks for a token."""
    head = {"num_cpus": 0, "include_dashboard": dashboard, "dashboard_host": "127.0.0.1", "dashboard_port": free_port()}
    # A job's entry command is `python`, which has to be this one.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with loopback_only(), environment({"PATH": path}), own_ray_folder() as home:
        with no_cloud_probe(home):
            cluster = Cluster(initialize_head=True, head_node_args=NODE | head | {"dashboard_agent_listen_port": 0})
        try:
            for _ in range(workers):
                add_worker(cluster)
            yield cluster
        finally:
            cluster.shutdown()


def add_worker(cluster: Cluster, **options: float) -> None:
    # Nodes that unpack a job's files into one folder replace them under each other's feet.
    cluster.add_node(**NODE | options, dashboard_agent_listen_port=0, runtime_env_dir_name=secrets.token_hex(4))


@contextmanager
def minio(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that lead a client to it."""
    port, key, secret = free_port(), "rehearsal", secrets.token_hex(16)
    own = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = ["minio", "server", folder / "s3", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    with subprocess.Popen([*command, "--quiet"], env=os.environ | own) as server, environment(variables):
        try:
            # The client's own retries wait for the server to start.
            if not any(bucket["Name"] == BUCKET for bucket in s3.client().list_buckets()["Buckets"]):
                s3.client().create_bucket(Bucket=BUCKET)
            yield variables
        finally:
            server.terminate()


def serve(folder: Path) -> None:
    with open(folder / "pid", "a") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.truncate(0)
        print(os.getpid(), file=record, flush=True)
        with minio(folder) as variables, ray_nodes() as cluster:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            variables |= {
                "RAY_API_SERVER_ADDRESS": f"http://{cluster.webui_url}",
                "RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"],
            }
            (folder / "new").write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
            (folder / "new").replace(folder / "variables")
            while True:
                time.sleep(3600)


def is_running(folder: Path) -> bool:
    """By its lock, as the number of a dead process may have gone to another."""
    with open(folder / "pid", "a") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def wait_for(condition: Callable[[], object], folder: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The cluster does not answer. See {folder / 'log'}.")
        time.sleep(0.2)


def start(folder: Path) -> None:
    if not shutil.which("minio"):
        sys.exit("MinIO's server, `minio`, is not on the PATH. conda-forge has it as minio-server.")
    variables = folder / "variables"
    if not is_running(folder):
        variables.unlink(missing_ok=True)
        with open(folder / "log", "w") as log:
            command = [sys.executable, __file__, "serve", "--folder", folder]
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        wait_for(lambda: variables.exists() or server.poll() is not None, folder)
    if not variables.exists():
        sys.exit(f"The cluster has not started. See {folder / 'log'}.")
    print(variables.read_text(), end="")
    print(f"The cluster is up, with the bucket s3://{BUCKET}.", file=sys.stderr)


def stop(folder: Path) -> None:
    if is_running(folder):
        os.kill(int((folder / "pid").read_text()), signal.SIGTERM)
        wait_for(lambda: not is_running(folder), folder)
    (folder / "variables").unlink(missing_ok=True)


def main() -> None:
    actions = {"start": start, "stop": stop, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=actions, help="serve is start, in the foreground")
    parser.add_argument("--folder", type=Path, default=Path("work/rehearsal"), help="for the bucket and the log")
    options = parser.parse_args()
    options.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold the token.
    actions[options.action](options.folder.resolve())


if __name__ == "__main__":
    main()
