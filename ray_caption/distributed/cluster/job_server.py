"""A cluster's Jobs API."""

import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import ray
import requests
from ray.job_submission import JobDetails, JobSubmissionClient

from ray_caption.distributed.cluster import compat
from ray_caption.distributed.cluster.private_cluster import environment
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import log

_PACKAGE = Path(__file__).parents[2]
_JOB_FILE, _MARK = "job.yaml", "ray-caption"
_CONNECT_SECONDS, _POLL_SECONDS, _OUTAGE_SECONDS = 15, 1, 120


@dataclass(frozen=True)
class SubmittedJob:
    """A job on a cluster, as `submit` returns it."""

    id: str
    name: str
    """The job file's."""
    state: str
    """pending, running, succeeded, failed or stopped."""
    started: datetime | None
    exit_status: int | None
    """None until it has ended."""
    message: str
    """Ray's word on the state."""


class JobServer:
    """A client of one cluster's Jobs API, which raises our own errors."""

    def __init__(self, address: str) -> None:
        self.address = _checked(address)
        for name in compat.UPLOAD_LOGGERS:
            logging.getLogger(name).setLevel(logging.INFO if log.isEnabledFor(logging.DEBUG) else logging.ERROR)
        # Ray would prefer the environment's address to the one that it is given.
        with self._translate_errors(), environment({"RAY_API_SERVER_ADDRESS": self.address}):
            # Ray's own requests have no time limit.
            requests.get(f"{self.address}/api/healthz", timeout=_CONNECT_SECONDS)
            self._client = JobSubmissionClient(self.address)

    def submit(self, name: str, settings: str, command: str) -> str:
        """Ship this package and a job file's text. Nothing of the environment goes along, so no credential does."""
        theirs = compat.server_version(self._client)
        if theirs.split(".")[:2] != ray.__version__.split(".")[:2]:
            raise InputError(f"The cluster runs Ray {theirs}, and this ray-caption needs its own, {ray.__version__}.")
        with tempfile.TemporaryDirectory() as scratch, self._translate_errors():
            # A copy, as Ray would leave out what a .gitignore above the package names, such as a whole .venv.
            package = shutil.copytree(_PACKAGE, Path(scratch, _PACKAGE.name), ignore=shutil.ignore_patterns("*.pyc"))
            home = Path(scratch, "job")
            home.mkdir()
            (home / _JOB_FILE).write_text(settings, "utf-8")
            return self._client.submit_job(
                entrypoint=f"python -m {_PACKAGE.name} {command} {_JOB_FILE}",
                runtime_env={"working_dir": str(home), "py_modules": [str(package)]},
                metadata={_MARK: name},
            )

    def jobs(self) -> list[SubmittedJob]:
        with self._translate_errors():
            ours = [job for job in self._client.list_jobs() if _MARK in (job.metadata or {})]
        return [_described(job) for job in sorted(ours, key=lambda job: job.start_time or 0)]

    def job(self, job_id: str) -> SubmittedJob:
        with self._translate_errors(job_id):
            return _described(self._client.get_job_info(job_id))

    def stop(self, job_id: str) -> bool:
        """Returns whether it was still running."""
        with self._translate_errors(job_id):
            return self._client.stop_job(job_id)

    def log(self, job_id: str, follow: bool) -> Iterator[str]:
        """The log so far; with `follow`, also the rest as it comes. A short outage does not end that."""
        shown, answered = 0, time.monotonic()
        while True:
            try:
                ended = self.job(job_id).exit_status is not None
                with self._translate_errors(job_id):
                    text = self._client.get_job_logs(job_id)
            except TemporaryError:
                if not follow or time.monotonic() - answered > _OUTAGE_SECONDS:
                    raise
            else:
                yield text[shown:]
                shown, answered = max(shown, len(text)), time.monotonic()
                if ended or not follow:
                    return
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _translate_errors(self, job_id: str | None = None) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"The token for {self.address} is missing or wrong: set RAY_AUTH_TOKEN to the cluster's, "
                "or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        except (ConnectionError, requests.ConnectionError, requests.Timeout):
            raise TemporaryError(
                f"No Ray dashboard answers at {self.address}: check the address and any tunnel."
            ) from None
        except (RuntimeError, requests.RequestException, KeyError) as error:
            cause = " ".join(str(error).split())[:200]
            if job_id and "code 404" in cause:
                raise InputError(f"{self.address} has no job {job_id}. To list them: ray-caption jobs list") from None
            kind = TemporaryError if "code 50" in cause else RayCaptionError
            raise kind(f"{self.address} does not answer as a Ray dashboard should: {cause}") from None


def _checked(address: str) -> str:
    whole = (address if "://" in address else f"http://{address}").rstrip("/")
    try:
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return whole
    except ValueError:
        pass
    raise InputError("`address` takes the URL of the cluster's dashboard, such as http://127.0.0.1:8265.")


def _described(job: JobDetails) -> SubmittedJob:
    state = job.status.value.lower()
    # A job that was killed or never began has no status of its own.
    failure = job.driver_exit_code if (job.driver_exit_code or 0) > 0 else 1
    return SubmittedJob(
        id=job.submission_id or "",
        name=(job.metadata or {}).get(_MARK, ""),
        state=state,
        started=datetime.fromtimestamp(job.start_time / 1000, UTC) if job.start_time else None,
        exit_status=(0 if state == "succeeded" else failure) if job.status.is_terminal() else None,
        message=(job.message or "").partition("\n")[0],
    )
