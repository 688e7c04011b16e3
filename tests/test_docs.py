"""Keeps the settings page equal to the settings. Run as a module, it rewrites the page."""

import inspect
import json
import re
from pathlib import Path

import pytest

import ray_caption
from ray_caption.config.decoders import DECODER_SETTINGS, DecoderSettings
from ray_caption.config.settings import BatchSettings, DecodingSettings, Job, Section

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/settings.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("ray_caption/**/*.md")])
MARK = "<!-- The rest is written by `python -m tests.test_docs`. -->\n"


def table(title, fields):
    lines = [f"\n## {title}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        assert field.description, f"{name} needs a docstring"
        default = "" if field.default in (None, []) else f"`{json.dumps(field.default).strip(chr(34))}`"
        lines.append(f"| `{name}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


def wanted_page():
    tables = []
    for title, section in Job.model_fields.items():
        if title == "model":
            shared = DecoderSettings.model_fields
            tables.append(table(title, {name: section.annotation.model_fields[name] for name in shared}))
            for decoder, kind in DECODER_SETTINGS.items():
                fields = {name: field for name, field in kind.model_fields.items() if name != "decoder"}
                own = {name: field for name, field in fields.items() if repr(field) != repr(shared.get(name))}
                tables.append(table(f"model, with decoder: {decoder}", own))
        elif isinstance(section.default, Section) and title != "teacher":  # It has the settings of caption.
            shared = BatchSettings.model_fields if isinstance(section.default, BatchSettings) else {}
            fields = section.annotation.model_fields
            tables.append(table(title, {name: fields[name] for name in fields if name not in shared}))
    tables.append(table("Both extract and caption", BatchSettings.model_fields))
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


@pytest.mark.parametrize("name", [name for name in ray_caption.__all__ if name.islower()])
def test_a_public_function_documents_each_argument_and_setting(name):
    function = getattr(ray_caption, name)
    assert all(f"\n{heading}:\n" in inspect.getdoc(function) for heading in ("Args", "Returns", "Raises"))
    sections = {stage: field.annotation for stage, field in Job.model_fields.items()}
    sections |= {"explain": DecodingSettings, "estimate": sections["caption"]}
    for parameter in inspect.signature(function).parameters.values():
        for keyword in sections[name].model_fields if parameter.kind == parameter.VAR_KEYWORD else [parameter.name]:
            assert re.search(rf"^ +{keyword}[:=]", inspect.getdoc(function), re.MULTILINE), keyword


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_in_the_docs_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
    for path in re.findall(r"`(\w+/[\w/-]+\.(?:py|yaml))`", text):
        assert (ROOT / path).exists() or (ROOT / "ray_caption" / path).exists(), path


def test_the_settings_page_matches_the_code():
    assert PAGE.read_text() == wanted_page(), "run: python -m tests.test_docs"


if __name__ == "__main__":
    PAGE.write_text(wanted_page())
