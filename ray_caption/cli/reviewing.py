"""The commands with which people check and correct captions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.options import AsJson, CaptionColumn, ImageColumn, Verbose
from ray_caption.progress import counted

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
