"""A batch job on a real cluster whose nodes come and go."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from cluster.local import add_worker, ray_nodes
from ray_caption import TemporaryError
from tests.support.collection import write_shards
from tests.support.running import running, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def nodes():
    with ray_nodes(workers=1, dashboard=False) as cluster:
        yield cluster


def test_a_path_that_a_worker_cannot_see_is_refused(nodes, tmp_path):
    # On one machine, only a path through the driver's own file descriptors is hidden from the workers.
    (tmp_path / "photo.jpg").write_text("")
    code = (
        "import os, ray; ray.init(); from ray_caption.distributed.cluster.shared_paths import check_shared;"
        f"check_shared([{str(tmp_path)!r}], [{str(tmp_path / 'out')!r}]); print('shared');"
        f"os.dup2(os.open({str(tmp_path)!r}, os.O_RDONLY), 900); check_shared(['/proc/self/fd/900/photo.jpg'])"
    )
    environment = os.environ | {"RAY_ADDRESS": nodes.address}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=200)
    assert "shared" in result.stdout and "cannot see /proc/self/fd/900/photo.jpg" in result.stderr
    assert not list((tmp_path / "out").iterdir())


def test_the_pool_outlives_all_its_nodes_and_grows_again(nodes, tmp_path, tiny_model, monkeypatch):
    write_shards(tmp_path / "shards", images := 6000)
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    log, options = tmp_path / "log", ["--set", "commit_seconds=0", "--set", "batch_size=20", "--model", tiny_model]
    with running(log, "caption", tmp_path / "shards", "-o", tmp_path / "out", *options) as program:
        wait_for(lambda: list(tmp_path.glob("out/*.parquet")))
        nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)
        wait_for(lambda: "Waiting for a node with a CPU" in log.read_text())
        add_worker(nodes, num_cpus=2)
        assert program.wait(300) == 0, log.read_text()
    assert [line.rpartition(", ")[2] for line in log.read_text().splitlines() if "Captioning" in line] == [
        "1 worker",
        "2 workers",
    ]
    rows = pd.read_parquet(tmp_path / "out")
    assert len(rows) == rows.uri.nunique() == rows.caption.count() == images


def test_an_actor_that_keeps_dying_ends_the_job_with_the_cause(nodes, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    monkeypatch.setenv("STUB_DIES", "1")
    arguments = ["caption", write_shards(tmp_path / "shards", 4), "-o", tmp_path / "out", "--model", tiny_model]
    with running(tmp_path / "log", *arguments, module="tests.support.stub_model") as program:
        assert program.wait(400) == TemporaryError.exit_status
    last_line = (tmp_path / "log").read_text().splitlines()[-1]
    assert "makes no progress" in last_line and "Actor" in last_line
