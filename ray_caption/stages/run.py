"""The `run` command."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job
from ray_caption.config.job_plan import plan_stages
from ray_caption.config.settings import Job
from ray_caption.distributed.cluster.scope import limited_to, ray_scope
from ray_caption.distributed.executors import RayExecutor
from ray_caption.storage import files
from ray_caption.tuning.space import read_space


def run(
    job_file: files.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    on_result: Callable[[str, Any], None] | None = None,
) -> dict[str, Any]:
    """Run the stages that a job file has, in order. Each does only what is left to do.

    Args:
        job_file: A YAML file with a section for each stage.
        overrides: Settings that replace the file's, with dotted keys such as `train.epochs`.
        on_result: Called with each stage's name and result as it ends.

    Returns:
        Each stage's result, by the stage's name.

    Raises:
        InputError: The job file is wrong. Any stage's own errors are raised too.
    """
    job = load_job(job_file, overrides or {})
    calls = plan_stages(job, str(job_file))
    if "tune" in calls:
        read_space(job.tune.space)  # A mistake in it must not wait for the stages before.
    results: dict[str, Any] = {}
    with limited_to(job.cluster), ray_scope():
        _check_paths(job)
        for stage, arguments in calls.items():
            trained = results.get("tune") or results.get("train")
            if stage == "caption" and trained and not job.caption.model:
                given = {name: value for name, value in arguments.items() if value != []}
                arguments = _own_model(job, trained.model) | given
            # Imported only now, so that a job that only captions never imports torch in the driver.
            function = "caption" if stage == "teacher" else stage
            module = importlib.import_module(f"ray_caption.stages.{function}")
            results[stage] = getattr(module, function)(**arguments)
            if on_result:
                on_result(stage, results[stage])
    return results


def _check_paths(job: Job) -> None:
    """The paths that workers use, looked at before the first stage and not after hours."""
    photos = [
        *job.teacher.input,
        *job.caption.input,
        *([job.prepare.images] if job.prepare.images else job.prepare.datasets),
    ]
    # A glob is left to its stage, and so is a path that not even the driver has.
    read = [path for path in map(files.resolve, photos) if os.path.exists(path)]
    written = (job.workdir, job.caption.output, job.teacher.output)
    RayExecutor().check_paths(read, [files.resolve_writable(path) for path in written if path])


def _own_model(job: Job, model: str) -> dict[str, str]:
    """The model that the job made. One that was trained on given topics has no extractor, so it captions with those."""
    described = load_model(model).description
    if not described.extractor.given:
        return {"model": model}
    stored = WorkDir.open(job.workdir or "").topics(described.training["topic_set"]).folder
    return {"model": model, "topics": job.topics.file if job.topics.file and job.caption.input else stored}
