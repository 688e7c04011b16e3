"""The commands that make captions and hand them on."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.messages import json_report
from ray_caption.cli.options import (
    AllowPrivateUrls,
    AsJson,
    Config,
    ImageColumn,
    Precision,
    RetryFailed,
    Sets,
    Split,
    Verbose,
    Workers,
)
from ray_caption.cli.settings import job_from, limits_of
from ray_caption.progress import counted, log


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
    schema: Annotated[
        str | None, Option(metavar="FILE", help="A JSON Schema for their replies, whose fields become columns.")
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
        "schema": schema,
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
    with json_report(as_json) as report:
        job = job_from(["caption", "cluster"], config, sets, **flags)
        settings = job.caption
        if not settings.input or not (settings.output or dry_run):
            raise ray_caption.InputError("Name the images and an output folder: ray-caption caption PHOTOS -o OUTPUT")
        with limits_of(job):
            result: Any = (ray_caption.estimate if dry_run else ray_caption.caption)(**settings.given())
        report |= results.as_json(result)
    if dry_run and not as_json:
        results.show_estimate(result, show)
    elif not as_json:
        results.show_captions(settings.output or "", show)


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
    settings = job_from(["caption"], None, sets, model=model, topics=topics, overwrite=overwrite).caption.given()
    if settings.keys() & {"input", "output"}:
        raise ray_caption.InputError("explain takes its images and its page as arguments, and not as settings.")
    models = settings.pop("model", None) or [None]  # The setting is a list, since `caption` takes ensembles.
    if len(models) > 1:
        raise ray_caption.InputError("explain shows one model's attention, and not an ensemble's. Name one model.")
    count = ray_caption.explain(images, output, model=models[0], **settings)
    log.info("%s shows %s", output, counted(count, "photo"))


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
