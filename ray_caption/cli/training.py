"""The commands that make a model and measure it."""

from typing import Annotated, Any

from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.options import (
    AsJson,
    CaptionColumn,
    Config,
    ImageColumn,
    Precision,
    RetryFailed,
    RunName,
    Sets,
    Split,
    Verbose,
    WorkDir,
    Workers,
)
from ray_caption.cli.settings import job_from, limits_of


def prepare(
    workdir: Annotated[str, Option("--output", "-o", metavar="WORKDIR", help="The work folder.")],
    datasets: Annotated[
        list[str] | None, Argument(metavar="DATASET...", help="A table, JSON or shard of captions, or a folder.")
    ] = None,
    images: Annotated[str | None, Option(metavar="DIR", help="The photos, if not beside the annotations.")] = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    only_corrections: Annotated[
        bool, Option("--only-corrections", help="Of a caption output, take only the captions that people wrote.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that ray-caption did not write.")] = False,
    config: Config = None,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Read and merge annotations, and build the vocabulary."""
    flags = {"image_column": image_column, "caption_column": caption_column, "only_corrections": only_corrections}
    settings = job_from(
        ["prepare"], config, sets, datasets=datasets or None, images=images, overwrite=overwrite, **flags
    ).prepare
    results.show("prepare", ray_caption.prepare(workdir=workdir, **settings.model_dump()))


def extract(
    workdir: WorkDir,
    backbone: Annotated[str | None, Option(metavar="NAME", help="timm, DINOv2 or SigLIP: hub name or folder.")] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Use this model's backbone, and write its topics too.")
    ] = None,
    workers: Workers = None,
    precision: Precision = None,
    retry_failed: RetryFailed = False,
    config: Config = None,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Store a feature grid for each image."""
    flags: dict[str, Any] = {"workers": workers, "precision": precision, "retry_failed": retry_failed}
    job = job_from(["extract", "cluster"], config, sets, backbone=backbone, model=model, **flags)
    with limits_of(job):
        ray_caption.extract(workdir, **job.extract.given())


def topics(workdir: WorkDir, config: Config = None, sets: Sets = None, verbose: Verbose = False) -> None:
    """Choose the topic words, make their extractor, and store each image's topics."""
    job = job_from(["topics", "cluster"], config, sets)
    with limits_of(job):
        results.show("topics", ray_caption.topics(workdir, **job.topics.given()))


def train(
    workdir: WorkDir,
    name: RunName = None,
    start_from: Annotated[str | None, Option(metavar="MODEL", help="A model folder or a bundled name.")] = None,
    workers: Workers = None,
    precision: Precision = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start the run again.")] = False,
    config: Config = None,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Train a captioner, or resume. The best model lands in WORKDIR/runs/RUN/model."""
    flags: dict[str, Any] = {"start_from": start_from, "workers": workers, "precision": precision}
    job = job_from(["train", "model", "cluster"], config, sets, name=name, overwrite=overwrite, **flags)
    with limits_of(job):
        results.show("train", ray_caption.train(workdir, model=job.model.given(), **job.train.given()))


def tune(
    workdir: WorkDir,
    config: Annotated[str, Option(metavar="FILE", help="A job file with a tune section.")],
    name: Annotated[str | None, Option(metavar="RUN", help="Its folder in WORKDIR/runs. Default: tune.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete the search's trials first.")] = False,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Search for the best settings, or resume. Leaves a table, a plot, best.yaml and the best model."""
    job = job_from(["tune", "train", "model", "cluster"], config, sets, name=name, overwrite=overwrite)
    with limits_of(job):
        found = ray_caption.tune(workdir, model=job.model.given(), train=job.train.given(), **job.tune.given())
    results.show("tune", found)


def evaluate(
    captions: Annotated[str, Argument(metavar="CAPTIONS", help="A caption output or a COCO results file.")],
    references: Annotated[str, Argument(metavar="REFERENCES", help="Annotations or a work folder.")],
    split: Split = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    intervals: Annotated[bool, Option("--intervals", help="Add CIDEr's 95% bootstrap interval.")] = False,
    by_subject: Annotated[bool, Option("--by-subject", help="Add CIDEr for people, animals, food and so on.")] = False,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Add the paired difference in CIDEr from these other captions.")
    ] = None,
    spice: Annotated[bool, Option("--spice", help="Add SPICE and its subcategories.")] = False,
    corenlp: Annotated[str | None, Option(metavar="DIR", help="Stanford CoreNLP 3.6.0, which SPICE needs.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score captions: BLEU-1 to 4, METEOR, ROUGE-L, CIDEr, invented objects and variety."""
    flags: dict[str, Any] = {"split": split, "image_column": image_column, "caption_column": caption_column}
    flags |= {"intervals": intervals, "by_subject": by_subject, "against": against, "spice": spice, "corenlp": corenlp}
    scores = ray_caption.evaluate(captions, references, **flags)
    results.show("json" if as_json else "evaluate", scores)


def analyse(
    workdir: WorkDir,
    name: RunName = None,
    split: Annotated[str, Option(metavar="NAME", help="train, val or test.")] = "val",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure a run's CIDEr, its topics' precision and recall, and its gate by word."""
    analysis = ray_caption.analyse(workdir, name=name or "default", split=split)
    results.show("json" if as_json else "analyse", vars(analysis))
