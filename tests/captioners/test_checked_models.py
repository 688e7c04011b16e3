"""`check` tries a job's hf:, openai: and python: models before the job is paid for."""

import sys

import pytest
import yaml

import ray_caption
from ray_caption.captioners.prompted import load_prompted
from ray_caption.config.settings import PromptSettings
from ray_caption.distributed.cluster.node_checks import NodeCheck, library_versions
from tests.support.chat_server import failure
from tests.support.scenes import write_photos


def problems_of(name, job_has_gpus=False, **settings):
    model = load_prompted(name, PromptSettings(**settings), "auto")
    return NodeCheck(library_versions(), [], [], None, [model]).run(has_gpu=False, job_has_gpus=job_has_gpus)


def test_a_wrong_key_is_found_also_on_a_cpu_node_of_a_gpu_cluster(server):
    assert problems_of("openai:seer", endpoint=server.endpoint) == []
    server.script = lambda request: failure(401)
    (problem,) = problems_of("openai:seer", job_has_gpus=True, endpoint=server.endpoint)
    assert "OPENAI_API_KEY" in problem


def test_a_server_that_is_down_is_a_problem(server):
    server.script = lambda request: failure(503)
    (problem,) = problems_of("openai:seer", endpoint=server.endpoint, request_tries=2)
    assert "503" in problem


def test_a_model_is_loaded_only_where_the_job_would_run_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "unloadable.py").write_text("def Model(device):\n    raise OSError('no weights')\n")
    (problem,) = problems_of("python:unloadable:Model")
    assert "no weights" in problem
    assert problems_of("python:unloadable:Model", job_has_gpus=True) == []


def test_a_hub_model_that_runs_is_no_problem(tiny_vlm):
    assert problems_of(f"hf:{tiny_vlm}") == []


@pytest.mark.parametrize("role", ["model", "fallback"])
def test_the_job_files_model_is_asked_from_a_worker(ray_cluster, server, tiny_model, tmp_path, out, role):
    write_photos(tmp_path / "photos", range(2))
    caption = {"input": str(tmp_path / "photos"), "output": str(out), "model": str(tiny_model)}
    caption |= {role: "openai:seer", "endpoint": server.endpoint}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"caption": caption}))
    server.script = lambda request: failure(404, "no such model")
    ((problem,),) = ray_caption.check(tmp_path / "job.yaml").values()
    assert "model's name" in problem
    assert all(request.is_probe for request in server.requests), "no photo of the user's is sent"
