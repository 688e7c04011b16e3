"""The commands with which people check and correct captions."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.options import AllowPrivateUrls, AsJson, CaptionColumn, ImageColumn, Verbose
from ray_caption.progress import counted, log

if TYPE_CHECKING:
    from ray_caption.stages.correct import CorrectionSummary

_Output = Annotated[str, Argument(metavar="OUTPUT", help="A folder that `caption` wrote.")]
_NAMES_SHOWN = 20
_NOT_TAKEN = {
    "unmatched": "no such photo in the output",
    "ambiguous": "the name fits several photos; add its folder",
    "conflicting": "several captions for one photo; keep one",
    "outdated": "written again since this table was exported; export it anew, or keep only your edits and two columns",
}


def review(
    output: _Output,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Another output of the same photos, to compare with blind.")
    ] = None,
    error_rate: Annotated[
        float, Option(metavar="X", help="The share of wrong captions that you can accept, for the suggested cut.")
    ] = 0.1,
    port: Annotated[int | None, Option(metavar="N", help="On 127.0.0.1. Default: any free one.")] = None,
    report: Annotated[bool, Option("--report", help="Only print the results so far. --json does that too.")] = False,
    allow_private_urls: AllowPrivateUrls = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Judge, correct and search captions in a browser, and learn how often they are wrong."""
    flags: dict[str, Any] = {"error_rate": error_rate, "port": port or 0, "allow_private_urls": allow_private_urls}
    with ray_caption.review(output, against, serve=not (report or as_json), **flags) as under_way:
        if under_way.url:
            log.info("Open this address. All that you do there is saved at once, and Ctrl-C ends the review.")
            with suppress(KeyboardInterrupt):
                print(under_way.url, flush=True)
                under_way.wait()
        found = under_way.report()
    if as_json:
        results.show("json", found)
    else:
        print(*_report_lines(found), sep="\n")


def _report_lines(found: dict[str, Any]) -> Iterator[str]:
    from ray_caption.reviewing.wording import in_words

    words = in_words(found)
    yield from words["overall"]
    if found["overall"]["judged"]:
        for row in [("Confidence", "Captions", "Judged", "Wrong"), *words["bands"]]:
            yield "{:<12}{:>10}{:>8}  {}".format(*row).rstrip()
        yield from words["cuts"]
    yield from words["comparison"]


def correct(
    output: _Output,
    table: Annotated[str, Argument(metavar="TABLE", help="Photos and their captions, or an export that you edited.")],
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    undo: Annotated[bool, Option("--undo", help="Give the table's photos the model's captions again.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Put people's captions in place of the model's. No later run replaces them."""
    summary = ray_caption.correct(output, table, image_column=image_column, caption_column=caption_column, undo=undo)
    if as_json:
        results.show("json", summary)
        return
    for line in _correction_lines(summary, undo):
        print(results.printable(line))


def _correction_lines(summary: "CorrectionSummary", undo: bool) -> Iterator[str]:
    done = f"Undid {counted(summary.undone, 'correction')}"
    yield f"{done if undo else 'Corrected ' + counted(summary.corrected, 'caption')}; {summary.unchanged:,} unchanged"
    for field, cause in _NOT_TAKEN.items():
        if names := getattr(summary, field):
            yield f"Left out {counted(len(names), 'photo')} ({cause}):"
            yield from (f"  {name}" for name in names[:_NAMES_SHOWN])
            if len(names) > _NAMES_SHOWN:
                yield f"  and {len(names) - _NAMES_SHOWN:,} more, which --json lists"
