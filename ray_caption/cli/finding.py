"""The commands that find photos in a caption output."""

from typing import Annotated

from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.options import AllowPrivateUrls, AsJson, Verbose
from ray_caption.progress import counted, log

Output = Annotated[str, Argument(metavar="OUTPUT", help="A folder that `caption` wrote.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that is not ours or was edited.")]


def search(
    output: Output,
    text: Annotated[str | None, Argument(metavar="TEXT", help="What to look for, in quotes.")] = None,
    like: Annotated[str | None, Option(metavar="PHOTO", help="In place of a text: find photos like this.")] = None,
    top: Annotated[int, Option(metavar="N", help="How many photos to list.")] = 10,
    page: Annotated[str | None, Option("--output", "-o", metavar="PAGE.html", help="Show them on a page too.")] = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
    allow_private_urls: AllowPrivateUrls = False,
    verbose: Verbose = False,
) -> None:
    """Find photos by a text, or by another photo."""
    matches = ray_caption.search(
        output, text, like=like, top=top, page=page, overwrite=overwrite, allow_private_urls=allow_private_urls
    )
    if as_json:
        results.show("json", matches)
        return
    width = max((len(match["uri"]) for match in matches), default=0)
    for match in matches:
        print(results.printable(f"{match['score']:6.3f}  {match['uri']:{width}}  {match['caption']}"))
    if page:
        log.info("%s shows %s", page, counted(len(matches), "photo"))
    elif not matches:
        log.info("Nothing was found.")


def duplicates(
    output: Output,
    dest: Annotated[str, Option("--output", "-o", metavar="FILE", help="The table: .csv, .jsonl or .parquet.")],
    overwrite: Overwrite = False,
    allow_private_urls: AllowPrivateUrls = False,
    verbose: Verbose = False,
) -> None:
    """List the photos that are resized, recompressed or lightly edited copies of each other. Deletes nothing."""
    rows = ray_caption.duplicates(output, dest, overwrite=overwrite, allow_private_urls=allow_private_urls)
    groups = len({row["group"] for row in rows})
    log.info("%s lists %s in %s", dest, counted(len(rows), "photo"), counted(groups, "group"))
