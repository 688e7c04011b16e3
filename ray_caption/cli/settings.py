"""A command's settings, gathered from its job file, its --set and its flags."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import ray_caption

if TYPE_CHECKING:
    from ray_caption.config.settings import Job


def job_from(sections: list[str], config: str | None, sets: list[str] | None, **flags: Any) -> "Job":
    """The job file, under --set, under the flags. A key without a section belongs to the first one."""
    from ray_caption.config.job_file import load_job, parse_assignment

    overrides = {}
    for key, value in map(parse_assignment, sets or []):
        if "." in key and key.partition(".")[0] not in sections:
            load_job(None, {key: value})  # A misspelt key gets its suggestion first.
            raise ray_caption.InputError(f"The setting {key} has no effect on {sections[0]}.")
        overrides[key if "." in key else f"{sections[0]}.{key}"] = value
    from_flags = {
        f"{sections[0]}.{name}": value for name, value in flags.items() if value is not None and value is not False
    }
    return load_job(config, overrides | from_flags, sections)


def limits_of(job: "Job") -> AbstractContextManager[None]:
    from ray_caption.distributed.cluster.scope import limited_to

    return limited_to(job.cluster)
