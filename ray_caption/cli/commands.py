"""Arguments in. Each command gathers its settings and calls the public function of the same name."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import ray_caption
from ray_caption.cli import jobs, results
from ray_caption.cli.messages import as_our_error
from ray_caption.cli.options import (
    AllowPrivateUrls,
    AsJson,
    CaptionColumn,
    Config,
    ImageColumn,
    JobFile,
    Precision,
    RetryFailed,
    RunName,
    Sets,
    Split,
    Verbose,
    WorkDir,
    Workers,
)
from ray_caption.progress import counted, log

if TYPE_CHECKING:
    from ray_caption.config.settings import Job

app = typer.Typer(
    help="Train image captioners and caption stored images at scale, on Ray. Paths may be local or s3://.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ray-caption {version('ray-caption')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@contextmanager
def _json_report(asked: bool) -> Iterator[dict[str, Any]]:
    """Yields a report to fill in. If it was asked for, it is printed with the outcome, also after an error."""
    report: dict[str, Any] = {}
    try:
        yield report
    except (ray_caption.RayCaptionError, OSError) as error:
        if asked:
            ours = as_our_error(error)
            results.show("json", {"exit_status": ours.exit_status, "error": str(ours), **report})
        raise
    if asked:
        results.show("json", {"exit_status": 0, "error": None, **report})


def _job(sections: list[str], config: str | None, sets: list[str] | None, **flags: Any) -> "Job":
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


def _limits_of(job: "Job") -> AbstractContextManager[None]:
    from ray_caption.distributed.cluster.scope import limited_to

    return limited_to(job.cluster)


@app.command()
def caption(
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="INPUT...", help="Folders, globs, images, shards, zips, Parquet files or lists."),
    ] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="OUTPUT", help="The output folder.")] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A model folder or a bundled name; repeat it for an ensemble. Or hf:NAME, openai:NAME or "
            "python:MODULE:NAME.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="For those last three. {column} takes a value from the input list.")
    ] = None,
    fallback: Annotated[
        str | None, Option(metavar="MODEL", help="A second model, which redoes the doubtful captions.")
    ] = None,
    topics: Annotated[str | None, Option(metavar="FILE", help="Each image's topics, in place of the model's.")] = None,
    names: Annotated[
        str | None, Option(metavar="FILE", help="Your own names for things, one on each line. They need no training.")
    ] = None,
    beam_size: Annotated[int | None, Option(metavar="N", help="Default: 3, or the output's own.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Only the first N images, to try it out.")] = None,
    sample: Annotated[int | None, Option(metavar="N", help="Only N images, drawn uniformly with a fixed seed.")] = None,
    split: Split = None,
    image_column: ImageColumn = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Skip matching files and folders. Can be repeated.")
    ] = None,
    moved_from: Annotated[
        str | None, Option(metavar="OLD", help="The input's former folder. Its rows are kept under the new paths.")
    ] = None,
    workers: Workers = None,
    precision: Precision = None,
    allow_private_urls: AllowPrivateUrls = False,
    retry_failed: RetryFailed = False,
    prune: Annotated[bool, Option("--prune", help="Remove the rows of images that have vanished.")] = False,
    upgrade: Annotated[bool, Option("--upgrade", help="Replace captions made by another model, resumably.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace all of the output's rows.")] = False,
    show: Annotated[int, Option(metavar="N", min=0, help="How many captions to print at the end.")] = 10,
    dry_run: Annotated[bool, Option("--dry-run", help="Try a sample and estimate the job. Writes nothing.")] = False,
    as_json: AsJson = False,
    config: Config = None,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Caption a collection of images. Run it again to resume, or to pick up new and changed ones."""
    flags: dict[str, Any] = {"retry_failed": retry_failed, "prune": prune, "upgrade": upgrade, "overwrite": overwrite}
    flags |= {
        "model": model or None,
        "topics": topics,
        "names": names,
        "beam_size": beam_size,
        "prompt": prompt,
        "fallback": fallback,
        "limit": limit,
        "sample_size": sample,
        "split": split,
        "image_column": image_column,
        "workers": workers,
        "exclude": exclude or None,
        "moved_from": moved_from,
    }
    flags |= {
        "input": inputs or None,
        "output": output,
        "precision": precision,
        "allow_private_urls": allow_private_urls,
    }
    with _json_report(as_json) as report:
        job = _job(["caption", "cluster"], config, sets, **flags)
        settings = job.caption
        if not settings.input or not (settings.output or dry_run):
            raise ray_caption.InputError("Name the images and an output folder: ray-caption caption PHOTOS -o OUTPUT")
        with _limits_of(job):
            result: Any = (ray_caption.estimate if dry_run else ray_caption.caption)(**settings.given())
        report |= results.as_json(result)
    if dry_run and not as_json:
        results.show_estimate(result, show)
    elif not as_json:
        results.show_captions(settings.output or "", show)


@app.command()
def export(
    output: Annotated[str, Argument(metavar="OUTPUT", help="A folder that `caption` wrote.")],
    format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="jsonl, csv, parquet, coco, sidecar, xmp, webdataset, huggingface, or html for a gallery. "
            "Default: by the suffix of -o, else jsonl.",
        ),
    ] = None,
    dest: Annotated[
        str | None, Option("--dest", "-o", metavar="DEST", help="Default: standard output; sidecars beside the images.")
    ] = None,
    since: Annotated[str | None, Option(metavar="RUN", help="Only rows written after this run (id or number).")] = None,
    join: Annotated[
        str | None, Option(metavar="TABLE", help="Write this list's own rows, each with its photo's caption.")
    ] = None,
    image_column: ImageColumn = None,
    min_confidence: Annotated[
        float | None,
        Option(
            metavar="X", help="Leave out less confident captions. 0 keeps doubtful ones in sidecars and training sets."
        ),
    ] = None,
    search: Annotated[str | None, Option(metavar="WORDS", help="Only captions that have all these words.")] = None,
    sentence_case: Annotated[bool, Option("--sentence-case", help="Add a capital and a full stop.")] = False,
    short_names: Annotated[bool, Option("--short-names", help="For xmp: write a.xmp, not a.jpg.xmp.")] = False,
    keep_noai: Annotated[bool, Option("--keep-noai", help="In a training set, keep photos tagged noai.")] = False,
    allow_private_urls: AllowPrivateUrls = False,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace a file that is not ours or was edited, or a much larger training set."),
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Write captions as other tools want them."""
    flags: dict[str, Any] = {"since": since, "join": join, "min_confidence": min_confidence, "search": search}
    flags |= {"sentence_case": sentence_case, "short_names": short_names, "allow_private_urls": allow_private_urls}
    flags |= {"image_column": image_column, "keep_noai": keep_noai}
    rows = ray_caption.export(output, format, dest, overwrite=overwrite, **flags)
    log.info("Exported %s%s", counted(rows, "row"), f" to {dest}" if dest else "")


@app.command()
def explain(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Photos, or any input of `caption`; 100 at most.")],
    output: Annotated[str, Option("--output", "-o", metavar="PAGE.html", help="The page to write.")],
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="A model folder or a bundled name.")] = None,
    topics: Annotated[str | None, Option(metavar="FILE", help="Each image's topics, in place of the model's.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is not an earlier page.")] = False,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Show the attention, the topics and the gate behind each word, on one page. --set takes decoding settings."""
    settings = _job(["caption"], None, sets, model=model, topics=topics, overwrite=overwrite).caption.given()
    if settings.keys() & {"input", "output"}:
        raise ray_caption.InputError("explain takes its images and its page as arguments, and not as settings.")
    models = settings.pop("model", None) or [None]  # The setting is a list, since `caption` takes ensembles.
    if len(models) > 1:
        raise ray_caption.InputError("explain shows one model's attention, and not an ensemble's. Name one model.")
    count = ray_caption.explain(images, output, model=models[0], **settings)
    log.info("%s shows %s", output, counted(count, "photo"))


@app.command()
def status(
    path: Annotated[str, Argument(metavar="PATH", help="A caption output or a work folder.")],
    check: Annotated[bool, Option("--check", help="Exit with 1 unless it is a finished, complete output.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Show how far an output or a work folder has come, running or not."""
    found = ray_caption.status(path)
    if check and found["kind"] != "captions":
        raise ray_caption.InputError(f"{path} is a work folder, and `check` is for a caption output.")
    results.show("json" if as_json else "status", found)
    if check and not found["complete"]:
        raise typer.Exit(1)


@app.command()
def prepare(
    workdir: Annotated[str, Option("--output", "-o", metavar="WORKDIR", help="The work folder.")],
    datasets: Annotated[
        list[str] | None, Argument(metavar="DATASET...", help="A table, JSON or shard of captions, or a folder.")
    ] = None,
    images: Annotated[str | None, Option(metavar="DIR", help="The photos, if not beside the annotations.")] = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that ray-caption did not write.")] = False,
    config: Config = None,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Read and merge annotations, and build the vocabulary."""
    columns = {"image_column": image_column, "caption_column": caption_column}
    settings = _job(
        ["prepare"], config, sets, datasets=datasets or None, images=images, overwrite=overwrite, **columns
    ).prepare
    results.show("prepare", ray_caption.prepare(workdir=workdir, **settings.model_dump()))


@app.command()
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
    job = _job(["extract", "cluster"], config, sets, backbone=backbone, model=model, **flags)
    with _limits_of(job):
        ray_caption.extract(workdir, **job.extract.given())


@app.command()
def topics(workdir: WorkDir, config: Config = None, sets: Sets = None, verbose: Verbose = False) -> None:
    """Choose the topic words, make their extractor, and store each image's topics."""
    job = _job(["topics", "cluster"], config, sets)
    with _limits_of(job):
        results.show("topics", ray_caption.topics(workdir, **job.topics.given()))


@app.command()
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
    job = _job(["train", "model", "cluster"], config, sets, name=name, overwrite=overwrite, **flags)
    with _limits_of(job):
        results.show("train", ray_caption.train(workdir, model=job.model.given(), **job.train.given()))


@app.command()
def tune(
    workdir: WorkDir,
    config: Annotated[str, Option(metavar="FILE", help="A job file with a tune section.")],
    name: Annotated[str | None, Option(metavar="RUN", help="Its folder in WORKDIR/runs. Default: tune.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete the search's trials first.")] = False,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Search for the best settings, or resume. Leaves a table, a plot, best.yaml and the best model."""
    job = _job(["tune", "train", "model", "cluster"], config, sets, name=name, overwrite=overwrite)
    with _limits_of(job):
        found = ray_caption.tune(workdir, model=job.model.given(), train=job.train.given(), **job.tune.given())
    results.show("tune", found)


@app.command()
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


@app.command()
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


@app.command()
def run(job: JobFile, as_json: AsJson = False, sets: Sets = None, verbose: Verbose = False) -> None:
    """Run the stages of a job file. Each does only what is left to do."""
    from ray_caption.config.job_file import parse_assignment

    with _json_report(as_json) as report:
        on_result = report.setdefault("stages", {}).__setitem__ if as_json else results.show
        ray_caption.run(job, dict(map(parse_assignment, sets or [])), on_result=on_result)


@app.command()
def check(job: JobFile, sets: Sets = None, verbose: Verbose = False) -> None:
    """Try a job's libraries, images, output and GPU on one node of each kind. Exits with 1 if any has a problem."""
    from ray_caption.config.job_file import parse_assignment

    problems = ray_caption.check(job, dict(map(parse_assignment, sets or [])))
    results.show("check", problems)
    if any(problems.values()):
        raise typer.Exit(1)


app.command()(jobs.submit)
app.add_typer(jobs.app, name="jobs")
