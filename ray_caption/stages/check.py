"""The `check` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_caption.artifacts.backbone_files import BackboneFiles, fetch_backbone
from ray_caption.artifacts.model_folder import STARTER_MODEL, frozen_backbones, load_model
from ray_caption.captioners.prompted import is_prompted, load_prompted
from ray_caption.captioners.prompted.base import PromptedCaptioner
from ray_caption.config.job_file import load_job
from ray_caption.config.job_plan import CORPUS_FILE, plan_stages
from ray_caption.config.settings import DEFAULT_BACKBONE, Job
from ray_caption.distributed.cluster.node_checks import check_nodes
from ray_caption.distributed.cluster.scope import limited_to, ray_scope
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.containers.index import index_container
from ray_caption.sources.finding import find_sources
from ray_caption.sources.listing import Listing
from ray_caption.sources.reading import listed_names
from ray_caption.storage import files

_IMAGES = 4


def check(job_file: files.PathLike, overrides: Mapping[str, Any] | None = None) -> dict[str, list[str]]:
    """Try a job's libraries, images, output and GPU on one node of each kind. It leaves no file behind.

    Args:
        job_file: A YAML job file.
        overrides: Settings that replace the file's, with dotted keys such as `cluster.gpus`.

    Returns:
        For each kind of node, a sentence for each of its problems. All lists are empty if the job can run.

    Raises:
        InputError: The job file is wrong, or not even the driver finds the job's images or model.
    """
    job = load_job(job_file, overrides or {})
    stages = plan_stages(job, str(job_file))
    uris = _first_images(job, job.caption.input or _photos_of_training(job))
    folders = [files.resolve_writable(folder) for folder in (job.workdir, job.caption.output) if folder]
    with limited_to(job.cluster), ray_scope():
        return check_nodes(uris, folders, _backbone(job, "extract" in stages), _prompted_models(job), job.caption.urls)


def _photos_of_training(job: Job) -> list[str]:
    corpus = files.join(files.resolve(job.workdir), CORPUS_FILE) if job.workdir else None
    if corpus and files.stat(corpus):
        return [corpus]
    if not job.prepare.images:
        log.warning("No image is tried, because only `prepare` can tell where they are. Run that first.")
    return [job.prepare.images] if job.prepare.images else []


def _first_images(job: Job, inputs: Sequence[str]) -> list[str]:
    listing = Listing(
        [
            source
            for name in inputs
            for source in find_sources(name, job.caption.image_column if job.caption.input else None)
        ],
        lambda containers: (index_container(each.path, job.caption.max_bytes) for each in containers),
        exclude=job.caption.exclude,
        limit=_IMAGES,
    )
    uris = [uri for batch in listing for uri in listed_names(batch)]
    if inputs and not uris:
        raise InputError(f"No images were found in {', '.join(inputs)}.")
    return uris


def _backbone(job: Job, extracts: bool) -> BackboneFiles | None:
    if extracts and not job.extract.model:
        return fetch_backbone(job.extract.backbone or DEFAULT_BACKBONE, job.extract.size, job.extract.grid)
    name = job.extract.model or next(iter(job.caption.model), STARTER_MODEL)
    return None if is_prompted(name) else frozen_backbones([load_model(name)])[0]


def _prompted_models(job: Job) -> list[PromptedCaptioner]:
    named = [(name, each) for each in (job.teacher, job.caption) for name in (*each.model, each.fallback or "")]
    return [load_prompted(name, settings, "auto") for name, settings in named if is_prompted(name)]
