"""The commands that take a job file, and the `jobs` commands that go with `submit`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ray_caption
from ray_caption.cli import results
from ray_caption.cli.messages import json_report
from ray_caption.cli.options import AsJson, JobFile, Sets, Verbose
from ray_caption.progress import log

if TYPE_CHECKING:
    from ray_caption.distributed.cluster.job_server import JobServer

app = typer.Typer(help="List, follow and stop submitted jobs.", no_args_is_help=True, rich_markup_mode=None)

Address = Annotated[
    str,
    Option(
        metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard, such as http://127.0.0.1:8265."
    ),
]
JobId = Annotated[str, Argument(metavar="ID", help="As `submit` and `jobs list` print it.")]


def run(job: JobFile, as_json: AsJson = False, sets: Sets = None, verbose: Verbose = False) -> None:
    """Run the stages of a job file. Each does only what is left to do."""
    from ray_caption.config.job_file import parse_assignment

    with json_report(as_json) as report:
        on_result = report.setdefault("stages", {}).__setitem__ if as_json else results.show
        ray_caption.run(job, dict(map(parse_assignment, sets or [])), on_result=on_result)


def check(job: JobFile, sets: Sets = None, verbose: Verbose = False) -> None:
    """Try a job's libraries, images, output and GPU on one node of each kind. Exits with 1 if any has a problem."""
    from ray_caption.config.job_file import parse_assignment

    problems = ray_caption.check(job, dict(map(parse_assignment, sets or [])))
    results.show("check", problems)
    if any(problems.values()):
        raise typer.Exit(1)


def submit(
    job: JobFile,
    address: Address,
    no_wait: Annotated[bool, Option("--no-wait", help="Print the job's id, and return at once.")] = False,
    check: Annotated[bool, Option("--check", help="Only try the cluster, as `check` does.")] = False,
    sets: Sets = None,
    verbose: Verbose = False,
) -> None:
    """Run a job file on a cluster, show its log, and exit with its status."""
    from ray_caption.config.job_file import parse_assignment

    submitted = ray_caption.submit(
        job, address, dict(map(parse_assignment, sets or [])), wait=not no_wait, check=check, on_log=_show
    )
    if no_wait:
        print(submitted.id)
    elif submitted.exit_status:
        log.error(
            "The job %s %s. %s", submitted.id, submitted.state, submitted.message.partition(", last available")[0]
        )
        raise typer.Exit(submitted.exit_status)


@app.command("list")
def list_jobs(address: Address) -> None:
    """Show the jobs that `submit` sent, oldest first."""
    for job in _server(address).jobs():
        started = f"{job.started:%Y-%m-%d %H:%M} UTC" if job.started else ""
        print(results.printable(f"{job.id}  {job.state:9}  {started:20}  {job.name}"))


@app.command()
def logs(
    job_id: JobId,
    address: Address,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Show a job's log."""
    for text in _server(address).log(job_id, follow):
        _show(text)


@app.command()
def stop(job_id: JobId, address: Address) -> None:
    """Stop a job. Submitting it again resumes it."""
    log.info("The job %s %s.", job_id, "is stopping" if _server(address).stop(job_id) else "had already ended")


def _server(address: str) -> "JobServer":
    from ray_caption.distributed.cluster.job_server import JobServer

    return JobServer(address)


def _show(text: str) -> None:
    sys.stdout.write("\n".join(map(results.printable, text.expandtabs().split("\n"))))
    sys.stdout.flush()
