"""The program's commands. Each gathers its settings and calls the public function of the same name."""

from typing import Annotated

import typer
from typer import Option

from ray_caption.cli import captioning, finding, jobs, reviewing, training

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


# In the order of --help.
app.command()(captioning.caption)
app.command()(captioning.export)
app.command()(captioning.explain)
app.command()(captioning.status)
app.command()(finding.search)
app.command()(finding.duplicates)
app.command()(reviewing.review)
app.command()(reviewing.correct)
app.command()(training.prepare)
app.command()(training.extract)
app.command()(training.topics)
app.command()(training.train)
app.command()(training.tune)
app.command()(training.evaluate)
app.command()(training.analyse)
app.command()(jobs.run)
app.command()(jobs.check)
app.command()(jobs.submit)
app.add_typer(jobs.app, name="jobs")
