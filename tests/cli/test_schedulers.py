"""What a scheduler reads: JSON, exit statuses and metrics."""

import json
import os
import re
import time
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ray_caption
from ray_caption import RayCaptionError
from ray_caption.artifacts.batch_run import last_run
from ray_caption.cli.commands import app
from ray_caption.distributed.data.task_items import unpack
from ray_caption.storage import lock
from tests.support.running import wait_for
from tests.support.scenes import write_dataset, write_photos
from tests.support.web_server import web_server

MANUAL = (Path(__file__).parents[2] / "docs/platform.md").read_text()


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def undocumented(report):
    return [key for key in report if f"`{key}`" not in MANUAL]


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(8))
    (tmp_path / "photos/bad.jpg").touch()
    return tmp_path / "photos"


def test_version():
    assert re.fullmatch(r"ray-caption \d+\.\d+\.\d+\n", invoke("--version").stdout)


def test_check_passes_only_a_finished_and_complete_output(caption, executor, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_caption.progress._BURST_SECONDS", 0)  # So that two blocks give a rate
    out, seen = tmp_path / "out", []

    def checked():
        result = invoke("status", out, "--check", "--json")
        return result.exit_code, json.loads(result.stdout)["cause"]

    def interrupt(blocks):
        yield from (next(blocks) for _ in range(2))
        seen.append(ray_caption.status(out))
        raise KeyboardInterrupt

    caption(photos, out, limit=2)
    assert checked() == (1, None)
    executor.tamper = interrupt
    with pytest.raises(KeyboardInterrupt):
        caption(photos, out, batch_size=2, commit_seconds=0)
    assert checked() == (1, "It was interrupted.")
    assert (seen[0]["state"], seen[0]["last_run"]["ended_at"]) == ("running", None)
    assert seen[0]["seconds_left"] is not None

    executor.tamper, before = lambda blocks: blocks, datetime.now(UTC).replace(microsecond=0)
    run = caption(photos, out)
    assert checked() == (0, None)
    assert before <= datetime.fromisoformat(run.started_at) <= datetime.fromisoformat(run.ended_at) <= datetime.now(UTC)
    assert f"ended {run.ended_at}, precision float32" in invoke("status", out).stdout
    assert undocumented(ray_caption.status(out)) == []
    with lock.hold(str(out)):
        assert checked() == (1, None)
    last_run(str(out)).model_copy(update={"state": "running"}).save_in(str(out))
    assert checked() == (1, "It was killed, or its machine was lost.")


def test_a_run_that_ends_and_fails_is_not_complete(caption, photos, tmp_path):
    for number in range(12):
        (photos / f"bad{number}.jpg").touch()
    with pytest.raises(RayCaptionError):
        caption(photos, tmp_path / "out")
    result = invoke("status", tmp_path / "out", "--check")
    assert result.exit_code == 1 and "Cause: 13 of 21 images failed" in result.stdout


def test_json_is_printed_for_a_job_and_for_a_failure(cli, tmp_path):
    write_dataset(tmp_path / "data", 6, 2)
    job = f"workdir: {tmp_path}/work\nprepare: {{datasets: {tmp_path}/data}}\nevaluate: {{captions: nowhere}}\n"
    (tmp_path / "job.yaml").write_text(job)
    result = cli("run", tmp_path / "job.yaml", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["exit_status"], report["stages"]["prepare"]["images"]["train"]) == (2, 2, 6)
    assert "nowhere" in report["error"] and undocumented(report) == []


def test_on_ray_signed_urls_give_json_and_metrics_and_reach_no_file(ray_cluster, photos, tiny_model, tmp_path):
    import ray

    out, leaks = tmp_path / "mon été", []

    def look_for_leaks(request):
        leaks.extend(
            path for path in out.glob("_ray/items-*") if "secret" in str(unpack(path.read_bytes()).to_pylist())
        )
        return None if "secret" in request.path else (403, {}, b"")

    with web_server() as server:
        server.files, server.script = {f"/{path.name}": path.read_bytes() for path in photos.iterdir()}, look_for_leaks
        (tmp_path / "urls.txt").write_text("".join(f"{server.url}{path}?token=secret\n" for path in server.files))
        command = [
            "caption",
            tmp_path / "urls.txt",
            "-o",
            out,
            "--model",
            tiny_model,
            "--set",
            "allow_private_urls=true",
        ]
        estimate = json.loads(invoke(*command, "--dry-run", "--json").stdout)
        assert (estimate["planned"], estimate["failures"], out.exists()) == (9, {"corrupt": 1}, False)
        report = json.loads(invoke(*command, "--json").stdout)
    assert (report["exit_status"], report["succeeded"], report["failures"], leaks) == (0, 8, {"corrupt": 1}, [])
    assert undocumented(report | estimate) == []

    def exported():
        time.sleep(1)  # Ray gathers them every few seconds.
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.addheaders = [("Authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]
        with direct.open(f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}", timeout=30) as page:
            label = f'output="{tmp_path}/mon%20%C3%A9t%C3%A9"'
            lines = [line for line in page.read().decode().splitlines() if label in line]
            values = {line.partition("{")[0]: float(line.split()[-1]) for line in lines}
            return values if len(values) >= 3 else None

    values = wait_for(exported, 90)
    assert (values["ray_caption_rows_total"], values["ray_caption_errors_total"]) == (9, 1)
    assert "ray_caption_images_per_second" in values
