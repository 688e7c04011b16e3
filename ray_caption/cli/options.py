"""The arguments and options that several commands take."""

import logging
from typing import Annotated

from typer import Argument, Option

from ray_caption.progress import log


def _set_verbose(verbose: bool) -> None:
    if verbose:
        log.setLevel(logging.DEBUG)


WorkDir = Annotated[str, Argument(metavar="WORKDIR", help="A work folder, made by `prepare`.")]
Config = Annotated[str | None, Option(metavar="FILE", help="A job file to take this command's settings from.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Can be repeated.")]
Verbose = Annotated[bool, Option("--verbose", callback=_set_verbose, help="Show Ray's own messages too.")]
Workers = Annotated[int | None, Option(metavar="N", help="Default: fitted to the GPUs, else to the cores.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Also retry images that failed for a lasting reason.")]
Precision = Annotated[
    str | None, Option(metavar="TYPE", help="float32, bfloat16 or float16; int8 except in train. Default: auto.")
]
RunName = Annotated[str | None, Option(metavar="RUN", help="The run's folder in WORKDIR/runs. Default: default.")]
AllowPrivateUrls = Annotated[bool, Option("--allow-private-urls", help="Fetch URLs with private addresses too.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Of a corpus, only train, val or test.")]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="A table's column of photos, if its name is unusual.")]
CaptionColumn = Annotated[str | None, Option(metavar="NAME", help="A table's column of captions.")]
JobFile = Annotated[str, Argument(metavar="JOB.yaml", help="A job file.")]
