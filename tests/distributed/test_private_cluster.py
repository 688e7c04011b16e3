import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.running import is_loopback, listening
from tests.support.scenes import write_photos

# Runs in every Python process of the job. It notes each address, and stops the call unless that is loopback.
WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ["WATCH_LOG"], "a") as log:
        print(host, os.path.basename(sys.argv[0]), file=log)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(watch)
"""


@pytest.mark.ray
@pytest.mark.slow
def test_the_private_ray_stays_on_loopback_and_out_of_the_users_home(tmp_path, tiny_model):
    home, log = tmp_path / "home", tmp_path / "addresses"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    write_photos(tmp_path / "photos", range(3))
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    job = psutil.Popen(
        [
            sys.executable,
            "-m",
            "ray_caption",
            "caption",
            tmp_path / "photos",
            "-o",
            tmp_path / "out",
            "--model",
            tiny_model,
        ],
        env=bare | {"RAY_ADDRESS": "local", "HOME": str(home), "PYTHONPATH": str(tmp_path), "WATCH_LOG": str(log)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    listeners = set()
    for _ in range(1000):
        if job.poll() is not None:
            break
        listeners |= listening(job)
        time.sleep(0.3)
    else:
        job.kill()
    printed, messages = job.communicate()

    assert job.returncode == 0, messages
    assert [line.split()[0] for line in printed.splitlines()] == ["0.jpg", "1.jpg", "2.jpg"]
    # Progress comes by the clock, so a slow machine prints more of it.
    told = [line for line in messages.splitlines() if not re.match(r"Working \d/3 images, |Listing \d images, ", line)]
    told = [line for line in told if not line.startswith("Compiling the backbone")]
    assert told[0].startswith("Captioning 3 images on ")
    assert len(told) <= 2, "Ray's own messages belong in the log file"
    assert {"gcs_server", "raylet"} <= {name for _, name in listeners}
    assert [listener for listener in listeners if not is_loopback(listener[0])] == []
    assert {line.split()[0] for line in log.read_text().splitlines()} <= {"127.0.0.1", "::1", "localhost"}
    assert not (home / "ray_bootstrap_config.yaml").exists()
    assert not (home / ".ray").exists()


@pytest.mark.ray
def test_a_library_call_gives_the_sigterm_handler_back():
    code = """
import signal
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.distributed.cluster.scope import ray_scope
signal.signal(signal.SIGTERM, print)
with ray_scope():
    connect()
print(signal.getsignal(signal.SIGTERM) is print)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "active"}, True)])
def test_a_workers_idle_threads_sleep_unless_the_user_chose_otherwise(chosen, spins):
    code = """
import subprocess, sys, ray
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.distributed.cluster.scope import ray_scope
def openmp_settings():
    return subprocess.run([sys.executable, "-c", "import torch"], capture_output=True, text=True).stderr
with ray_scope():
    connect()
    print(ray.get(ray.remote(openmp_settings).remote()))
"""
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    variables = bare | chosen | {"OMP_DISPLAY_ENV": "verbose"}
    printed = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stdout
    assert (int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", printed)[1]) > 0) == spins
