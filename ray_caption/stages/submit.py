"""The `submit` command."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from ray_caption.artifacts.backbone_files import is_hub_name
from ray_caption.artifacts.model_folder import bundled_models
from ray_caption.captioners.prompted import is_prompted
from ray_caption.config.job_file import load_job
from ray_caption.config.job_plan import plan_stages
from ray_caption.config.settings import Job
from ray_caption.distributed.cluster.job_server import JobServer, SubmittedJob
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.tuning.space import read_space

_PATH_SETTINGS = """
    workdir prepare.datasets prepare.images extract.backbone extract.model topics.file topics.model topics.word_list
    train.start_from train.word_vectors caption.input caption.output caption.model caption.topics
    caption.fallback teacher.input teacher.output teacher.model teacher.fallback teacher.topics
    caption.schema teacher.schema evaluate.captions evaluate.references evaluate.against evaluate.corenlp
"""


def submit(
    job_file: files.PathLike,
    address: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    wait: bool = True,
    check: bool = False,
    on_log: Callable[[str], None] | None = None,
) -> SubmittedJob:
    """Run a job file on a cluster, with this copy of the package.

    Args:
        job_file: A YAML job file. Its paths must be on S3, or on a mount that all nodes share.
        address: The URL of the cluster's dashboard.
        overrides: Settings that replace the file's, with dotted keys such as `train.epochs`.
        wait: False returns as soon as the cluster has taken the job.
        check: True runs `check` on the cluster in place of the job.
        on_log: Called with each new piece of the job's log.

    Returns:
        The job's `id`, `state` and `exit_status`. A job that fails is returned like any other.

    Raises:
        InputError: The job file, the address or the token is wrong, or the cluster runs another version of Ray.
        TemporaryError: The dashboard does not answer.
    """
    job = load_job(job_file, overrides or {})
    if "tune" in plan_stages(job, str(job_file)):
        read_space(job.tune.space)
    for key, path in _paths(job):
        _check_path(key, path)
    server = JobServer(address)
    settings = yaml.safe_dump(job.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    job_id = server.submit(files.name(os.fspath(job_file)), settings, "check" if check else "run")
    if wait:
        log.info("Submitted %s. It goes on if this command ends; `ray-caption jobs stop` ends it.", job_id)
        for text in server.log(job_id, follow=True):
            if on_log:
                on_log(text)
    return server.job(job_id)


def _paths(job: Job) -> Iterator[tuple[str, str]]:
    for key in _PATH_SETTINGS.split():
        value: Any = job
        for name in key.split("."):
            value = getattr(value, name)
        yield from ((key, path) for path in ([value] if isinstance(value, str) else value or []))


def _check_path(key: str, path: str) -> None:
    is_model = key.endswith(("model", "start_from", "fallback"))
    if is_model and is_prompted(path):
        path = path.removeprefix("hf:")
        if is_prompted(path) or is_hub_name(path.partition("@")[0]):
            return
    files.refuse_other_schemes(path)
    if files.is_remote(path):
        if "@" in path.split("/")[2]:
            raise InputError(f"{key} has credentials in its address. Give them to the cluster's nodes instead.")
        return
    is_name = is_hub_name(path) if key == "extract.backbone" else is_model and path in bundled_models()
    if not os.path.isabs(path) and not is_name:
        raise InputError(
            f"{key} is {path}, which only this machine can see. "
            "Use s3://, or an absolute path on a mount that all the cluster's nodes share."
        )
