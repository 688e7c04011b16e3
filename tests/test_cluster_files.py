"""What can be checked of cluster/ without Docker, Kubernetes or AWS."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import typer
import yaml
from packaging.requirements import Requirement
from ray.scripts.scripts import cli as ray_cli

from ray_caption.cli.commands import app

ROOT = Path(__file__).parents[1]
RAYJOB, LAUNCHER = (yaml.safe_load((ROOT / "cluster" / name).read_text()) for name in ("rayjob.yaml", "aws.yaml"))
CLUSTER = RAYJOB["spec"]["rayClusterSpec"]


def strict(schema):
    """Kubernetes drops a misspelt key without a word, so an object with known keys takes no others here."""
    if not isinstance(schema, dict):
        return schema
    made = {key: strict(value) for key, value in schema.items() if key != "properties"}
    if "properties" in schema:
        made |= {"properties": {key: strict(value) for key, value in schema["properties"].items()}}
        made.setdefault("additionalProperties", False)
    return made


def parse(program, command):
    """The options that the real parser makes of a command line."""
    _, name, *arguments = shlex.split(command)
    return program.commands[name].make_context(name, arguments).params


def test_the_rayjob_fits_kuberays_schema(real_data):
    schema = strict(json.loads((real_data / "schemas/rayjob-v1.schema.json").read_text()))
    jsonschema.validate(RAYJOB, schema)
    with pytest.raises(jsonschema.ValidationError, match="sizeLimits"):
        jsonschema.validate(json.loads(json.dumps(RAYJOB).replace("sizeLimit", "sizeLimits")), schema)


def test_the_launcher_file_fits_rays_schema():
    jsonschema.validate(LAUNCHER, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))


def test_the_entry_commands_parse():
    job = parse(typer.main.get_command(app), RAYJOB["spec"]["entrypoint"])["job"]
    mounts = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert str(Path(job).parent) in [mount["mountPath"] for mount in mounts]
    head, worker = (parse(ray_cli, LAUNCHER[f"{kind}_start_ray_commands"][-1]) for kind in ("head", "worker"))
    assert (head["dashboard_host"], head["num_cpus"]) == ("127.0.0.1", 0)
    assert worker["address"].endswith(f":{head['port']}")


def test_one_ray_and_one_image_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (wanted,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "ray")
    in_image = re.findall(r"ray(?::|==)([\d.]+)", (ROOT / "cluster/Dockerfile").read_text())
    assert in_image == [CLUSTER["rayVersion"]] * 2 and CLUSTER["rayVersion"] in wanted.specifier
    texts = [path.read_text() for path in (ROOT / "cluster").iterdir() if path.is_file()]
    assert {tag for text in texts for tag in re.findall(r"/ray-caption:(\S+)", text)} == {project["version"]}


def test_the_head_is_spared_and_no_dashboard_is_open():
    head = CLUSTER["headGroupSpec"]
    assert (head["rayStartParams"]["num-cpus"], head["serviceType"]) == ("0", "ClusterIP")
    assert CLUSTER["authOptions"]["mode"] == LAUNCHER["auth_mode"] == "token"
    for group in [head, *CLUSTER["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        sizes = pod["volumes"][0]["emptyDir"]["sizeLimit"], pod["containers"][0]["resources"]["limits"]["memory"]
        shared, memory = (int(size.removesuffix("Gi")) for size in sizes)
        assert shared >= 0.3 * memory and pod["serviceAccountName"] == "ray-caption"


def test_the_weekly_runs_wait_for_this_rayjob():
    schedule = next(yaml.safe_load_all((ROOT / "cluster/weekly.yaml").read_text()))["spec"]
    steps = [each["args"][:2] for each in schedule["jobTemplate"]["spec"]["template"]["spec"]["initContainers"]]
    assert schedule["concurrencyPolicy"] == "Forbid" and steps[-1] == ["wait", f"rayjob/{RAYJOB['metadata']['name']}"]
    wait = schedule["jobTemplate"]["spec"]["template"]["spec"]["initContainers"][-1]["args"][-1]
    seconds = [RAYJOB["spec"]["activeDeadlineSeconds"], 3600 * int(re.fullmatch(r"--timeout=(\d+)h", wait)[1])]
    seconds += [schedule["jobTemplate"]["spec"]["activeDeadlineSeconds"], 7 * 24 * 3600]
    assert seconds == sorted(set(seconds)), "each wait must outlast the one inside it, and all end within the week"


def test_a_job_is_told_of_all_that_the_groups_offer():
    told = {
        each["name"]: int(each["value"])
        for each in CLUSTER["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    }
    for variable, resource in {"RAY_CAPTION_GPUS": "nvidia.com/gpu", "RAY_CAPTION_CPUS": "cpu"}.items():
        assert told[variable] == sum(
            group["maxReplicas"]
            * int(group["template"]["spec"]["containers"][0]["resources"]["limits"].get(resource, 0))
            for group in CLUSTER["workerGroupSpecs"]
        )
    gpus = LAUNCHER["available_node_types"]["gpu"]["max_workers"]
    assert f"--env RAY_CAPTION_GPUS={gpus}" in LAUNCHER["docker"]["run_options"]
    assert all("ImageId" in kind["node_config"] for kind in LAUNCHER["available_node_types"].values())


def test_the_image_has_every_extra_that_users_need():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (installed,) = re.findall(r"/tmp/source\[(.*?)\]", (ROOT / "cluster/Dockerfile").read_text())
    assert set(installed.split(",")) == set(extras) - {"dev", "bench"}


def test_the_model_server_fits_rays_schemas_and_listens_on_loopback():
    from ray.llm._internal.serve.core.configs.llm_config import LLMConfig  # The public name needs vLLM.
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate(yaml.safe_load((ROOT / "cluster/serve-llm.yaml").read_text()))
    (model,) = config.applications[0].args["llm_configs"]
    assert LLMConfig.model_validate(model).model_id == "my-model"
    assert (config.http_options.host, config.http_options.port) == ("127.0.0.1", 8000)
