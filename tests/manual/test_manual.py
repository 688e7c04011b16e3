"""The manual is the compatibility test: each of its commands and Python examples runs as it stands."""

import itertools
import json
import re
import shlex
import subprocess

import pytest

import ray_caption
from tests.manual.commands import OTHER_FLAGS, runnable
from tests.support.manual import SECTIONS

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(1200)]


def check_result(done, folder, status=0):
    """Besides its status, a command must leave what it names, and print JSON if it was asked to."""
    words, told = done.args, f"{shlex.join(done.args)}\n{done.stdout}\n{done.stderr}"
    assert done.returncode == status and (status or "Traceback" not in told), told
    if "--json" in words:
        assert json.loads(done.stdout), told
    output = dict(itertools.pairwise(words)).get("-o")
    if status or not output or "--dry-run" in words:
        return
    if words[1] == "caption":
        assert ray_caption.status(output if "://" in output else folder / output)["succeeded"] > 0, told
    elif "://" not in output:
        assert (folder / output).stat().st_size > 0, told


@pytest.mark.parametrize("section", [section for section in SECTIONS if runnable(section)], ids=str)
def test_the_examples_of(section, reader, tmp_path):
    for words in runnable(section):
        assert words[0] == "ray-caption" or words[:2] == ["python", "-c"], f"Give NOT_RUN a reason for {words}."
        check_result(reader.type(words, tmp_path), tmp_path)


@pytest.mark.parametrize("group", OTHER_FLAGS)
def test_the_other_flags_of(group, reader, tmp_path):
    job_id = ""
    reader.provide([], tmp_path)
    for line, status, pattern in OTHER_FLAGS[group]:
        words = shlex.split(line.replace("$ID", job_id))
        if status is None:  # It moves or copies a file.
            subprocess.run(words, cwd=tmp_path, check=True)
            continue
        done = reader.type(["ray-caption", *words], tmp_path)
        check_result(done, tmp_path, status)
        assert re.search(pattern.replace("$ID", job_id), done.stdout + done.stderr), (line, done.stdout, done.stderr)
        if words[0] == "submit":
            job_id = done.stdout.strip()
