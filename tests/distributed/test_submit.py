"""`submit` on a real head with two worker nodes, and a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import yaml
from ray.job_submission import JobSubmissionClient

import ray_caption
from cluster.local import ray_nodes
from ray_caption import InputError
from ray_caption.artifacts.caption_output import caption_table
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.storage import files
from tests.support.running import is_loopback, listening, running, wait_for
from tests.support.s3_server import SECRET, free_port
from tests.support.scenes import write_dataset, write_photos
from tests.support.tiny import SIZES

SMALL_JOB = "caption: {input: s3://none/photos, output: s3://none/out}"


@pytest.fixture(scope="module")
def nodes(s3_server):
    with ray_nodes() as cluster:
        yield cluster


@pytest.fixture
def address(nodes):
    return f"http://{nodes.webui_url}"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text(SMALL_JOB)
    return tmp_path / "job.yaml"


@pytest.mark.ray
@pytest.mark.slow
def test_the_shipped_copy_runs_and_its_failure_is_the_exit_status(address, job, tmp_path, cli, monkeypatch):
    # As a wheel installs it: in a folder that the .gitignore above it names.
    site = tmp_path / ".venv/site-packages"
    copy = shutil.copytree(Path(ray_caption.__file__).parent, site / "ray_caption")
    (tmp_path / ".gitignore").write_text("*\n")
    (copy / "stages/caption.py").write_text(
        "import ray\nfrom ray_caption import InputError\nWHO = 'the shipped copy'\n\n"
        "def on_worker():\n    from ray_caption.stages import caption\n    return caption.WHO\n\n"
        "def caption(**settings):\n    raise InputError(ray.get(ray.remote(on_worker).remote()))\n"
    )
    command = [sys.executable, "-m", "ray_caption", "submit", job, "--address", address]
    with ray_nodes(workers=0, dashboard=False):  # The job must not stray to a newer cluster on this machine.
        failed = subprocess.run(command, cwd=site, capture_output=True, text=True, timeout=300)
    assert (failed.returncode, "error: the shipped copy" in failed.stdout) == (2, True), failed

    (line,) = cli("jobs", "list", "--address", address).stdout.splitlines()
    job_id, state, *_, name = line.split()
    assert (state, name) == ("failed", "job.yaml")
    assert "the shipped copy" in cli("jobs", "logs", job_id, "--address", address).stdout
    monkeypatch.delenv("RAY_ADDRESS")  # Ray's client would prefer it to the address that it is given.
    stored = JobSubmissionClient(address).get_job_info(job_id).model_dump_json()
    assert SECRET not in stored and os.environ["RAY_AUTH_TOKEN"] not in stored
    assert [each for each in listening(psutil.Process()) if not is_loopback(each[0])] == []


@pytest.mark.ray
@pytest.mark.slow
def test_a_job_is_sent_off_and_stopped(address, job, cli):
    job_id = cli("submit", job, "--address", address, "--no-wait").stdout.strip()
    assert "is stopping" in cli("jobs", "stop", job_id, "--address", address).stderr
    cli("jobs", "logs", job_id, "--follow", "--address", address)
    assert [job_id, "stopped"] == cli("jobs", "list", "--address", address).stdout.splitlines()[-1].split()[:2]
    assert "has no job nothing" in cli("jobs", "stop", "nothing", "--address", address).stderr


@pytest.mark.ray
@pytest.mark.slow
def test_check_tries_the_workers_and_runs_no_job(address, tiny_model, tmp_path, cli):
    write_photos(tmp_path / "photos", range(2))
    caption = {"input": str(tmp_path / "photos"), "output": str(tmp_path / "out"), "model": str(tiny_model)}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"caption": caption}))
    done = cli("submit", tmp_path / "job.yaml", "--address", address, "--check")
    assert done.returncode == 0 and "A node with 1 CPU: No problem was found." in done.stdout, done
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.ray
@pytest.mark.slow
def test_a_wrong_token_gets_one_sentence(address, job, cli):
    refused = cli("submit", job, "--address", address, RAY_AUTH_TOKEN="wrong")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1) and "RAY_AUTH_TOKEN" in refused.stderr


def test_an_unreachable_address_gets_one_sentence(job, cli):
    refused = cli("submit", job, "--address", f"127.0.0.1:{free_port()}")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (75, 1) and "No Ray dashboard" in refused.stderr


def test_another_ray_gets_one_sentence(job, cli):
    class OldDashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"version": "4", "ray_version": "2.40.0"}).encode())

    with HTTPServer(("127.0.0.1", 0), OldDashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        refused = cli("submit", job, "--address", f"127.0.0.1:{server.server_port}", RAY_AUTH_TOKEN="any")
        server.shutdown()
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1) and "runs Ray 2.40.0" in refused.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"caption.output": "captions"}, "caption.output is captions, which only this machine can see"),
        ({"caption.model": ["resnet50", "my/model"]}, "caption.model is my/model"),
        ({"caption.input": "s3://key:secret@photos/2026"}, "^caption.input has credentials in its address"),
        ({"train.epochs": 2}, "needs the setting workdir"),
        ({"caption.beam_size": 0}, "cannot be 0"),
        ({}, "takes the URL of the cluster's dashboard"),
    ],
)
def test_the_file_is_checked_before_any_cluster_is_asked(job, overrides, message):
    with pytest.raises(InputError, match=message):
        ray_caption.submit(job, "ray://127.0.0.1:1", overrides)


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.timeout(1500)  # Every stage starts its own workers, and each of those imports torch.
def test_a_whole_job_on_s3_outlives_a_node(nodes, address, bucket, tiny_backbone, tmp_path):
    for folder, name in ((write_dataset(tmp_path / "data", 96, 12, 24), "data"), (tiny_backbone, "backbone")):
        for info in files.walk(str(folder)):
            files.write_bytes(info.path.replace(str(folder), f"{bucket}/{name}"), files.read_bytes(info.path))
    content = {
        "workdir": f"{bucket}/work",
        "prepare": {"datasets": f"{bucket}/data"},
        "extract": {"backbone": f"{bucket}/backbone"},
        "topics": {"learning_rate": 0.05},
        "model": SIZES,
        "train": {"workers": 2, "epochs": 3, "batch_size": 4, "learning_rate": 0.02, "checkpoint_minutes": 0},
        "tune": {"trials": 2, "grace_epochs": 3, "space": {"model.dropout": {"uniform": [0, 0.1]}}},
        "caption": {"split": "test", "output": f"{bucket}/captions"},
        "evaluate": None,
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(content))
    log = tmp_path / "log"
    with running(log, "submit", tmp_path / "job.yaml", "--address", address) as program:
        wait_for(
            lambda: program.poll() is not None or files.stat(f"{bucket}/work/runs/default/checkpoint.safetensors"), 700
        )
        nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
        assert program.wait(700) == 0, log.read_text()
    for line in ("2 workers with 96 images", "A training worker was lost", "1 worker with 96 images", "CIDEr"):
        assert line in log.read_text()
    assert len(TrainingRun.load(f"{bucket}/work/runs/default/run.json").epochs) == 3
    assert ray_caption.status(f"{bucket}/work")["searches"]["tune"]["trials"] == {"finished": 2}
    rows = [
        row
        for part in caption_table(f"{bucket}/captions").read(["uri", "caption", "model_id"])
        for row in part.to_pylist()
    ]
    assert sorted(row["uri"] for row in rows) == sorted(f"{bucket}/data/photos/{n}.jpg" for n in range(108, 132))
    assert all(row["caption"] and row["model_id"] == load_model(f"{bucket}/work/runs/tune/model").id for row in rows)
