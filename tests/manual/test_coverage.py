"""The manual's test leaves out no command and no flag, and the prose names no flag that has gone."""

import re
import shlex

import pytest
import typer

from ray_caption.cli.commands import app
from tests.manual.commands import ADDED_FLAGS, NOT_RUN, OTHER_FLAGS, SET_UP, runnable
from tests.support.manual import SECTIONS, read_sections


def commands(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


COMMANDS = dict(commands(typer.main.get_command(app)))


def flags_of(command):
    """Each flag's spellings."""
    return [parameter.opts for parameter in command.params if parameter.param_type_name == "option"]


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(["ray-caption", *path]))
def test_every_command_is_run_with_each_of_its_flags(path):
    ours = [*SET_UP, *(line for group in OTHER_FLAGS.values() for line, _, _ in group)]
    shown = [words[1:] for section in SECTIONS for words in runnable(section) if words[0] == "ray-caption"]
    typed = [*map(shlex.split, ours), *shown]
    used = {word for words in typed if tuple(words[: len(path)]) == path for word in words}
    assert used, "Show it in the manual, or add it to OTHER_FLAGS."
    unused = [spellings[0] for spellings in flags_of(COMMANDS[path]) if used.isdisjoint(spellings)]
    assert unused == [], "Show these in the manual, or add them to OTHER_FLAGS."


@pytest.mark.parametrize("start", [*NOT_RUN, *ADDED_FLAGS])
def test_each_exception_names_a_command_of_the_manual(start):
    assert any(" ".join(words).startswith(start) for section in SECTIONS for words in section.steps)


def test_the_flags_in_the_prose_exist():
    quoted = [code for section in SECTIONS for code in section.quoted]
    known = {path: {flag for flags in flags_of(command) for flag in flags} for path, command in COMMANDS.items()}
    anywhere = set().union(*known.values())
    for code in quoted:
        words = tuple(code.split())
        allowed = anywhere if code.startswith("--") else known.get(words[:2], known.get(words[:1]))
        if allowed is not None:
            assert set(re.findall(r"--[a-z-]+", code)) <= allowed, code


def test_commands_are_found_in_blocks_prose_and_tables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# One\n\n```sh\n# A remark\nray-caption a \\\n  'b c'  # Another\n```\n\nThen `ray-caption d`, or `e`.\n\n"
        "## Two\n\n| Do |\n|---|\n| `ray-caption f` |\n\n```python\nprint()\n```\n"
    )
    assert [section.steps for section in read_sections(page)] == [
        [["ray-caption", "a", "b c"], ["ray-caption", "d"]],
        [["ray-caption", "f"], ["python", "-c", "print()\n"]],
    ]
    page.write_text("# One\n\n```bash\nray-caption a\n```\n")
    with pytest.raises(AssertionError, match="would go untested"):
        read_sections(page)
