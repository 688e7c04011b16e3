"""Reads the commands and the Python examples out of the manual's pages."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass
class Section:
    """What a reader would type under one heading, in order."""

    page: str
    heading: str
    steps: list[list[str]] = field(default_factory=list)
    """The words of each command. A Python example is `python -c CODE`."""
    quoted: list[str] = field(default_factory=list)
    """All that the prose has in backticks."""

    def __str__(self):
        return f"{self.page}: {self.heading}"


def read_sections(page):
    sections = []
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            sections.append(Section(page.name, tokens[index + 1].content))
        elif token.type == "fence":
            sections[-1].steps += _steps_of_block(token.info, token.content)
        for code in (child.content for child in token.children or [] if child.type == "code_inline"):
            sections[-1].quoted.append(code)
            if code.startswith("ray-caption "):
                sections[-1].steps.append(shlex.split(code))
    return sections


def _steps_of_block(language, text):
    if language == "python":
        return [["python", "-c", text]]
    if language in ("text", "csv", "json", "yaml", "mermaid"):
        return []
    assert language == "sh", f"A block of {language or 'no language'} would go untested: {text}"
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


SECTIONS = [section for page in PAGES for section in read_sections(page)]
