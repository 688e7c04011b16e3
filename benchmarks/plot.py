"""Draws the performance page's table of quality and cost. The figures are read from the page, where they stand.

python -m benchmarks.plot
"""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PICTURE = PAGE.parent / "pictures/quality-and-cost.png"


class Row(NamedTuple):
    name: str
    core_hours: float
    right_captions: float
    cider: list[float]
    """The difference on COCO, then its interval. Empty for a captioner that was not scored."""


def numbers(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"[-+]?\d[\d.]*", cell.replace(",", ""))]


def read_table() -> list[Row]:
    section = PAGE.read_text().partition("## Quality and cost")[2].partition("\n## ")[0]
    _header, _rule, *lines = (line for line in section.splitlines() if line.startswith("|"))
    rows = []
    for line in lines:
        name, cost, coco, _pascal, *right = line.strip("|").split("|")
        plain_name = re.sub(r"\]\(.*\)|[\[`]", "", name).strip()
        rows.append(Row(plain_name, numbers(cost)[0], sum(numbers(cell)[0] for cell in right), numbers(coco)))
    return rows


def draw(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    counts, scores = figure.subplots(1, 2, width_ratios=[3, 2])
    for number, row in enumerate(rows):
        style = {"marker": "osD^v"[number % 5], "color": f"C{number}", "linestyle": ""}
        counts.plot(row.core_hours, row.right_captions, label=row.name, **style)
        if row.cider:
            difference, *interval = row.cider
            errors = [[abs(end - difference)] for end in interval] or None
            scores.errorbar(row.core_hours, difference, errors, capsize=3, **style)
    counts.set(xscale="log", ylim=(0, 100), ylabel="Right captions of 100 mixed images")
    counts.xaxis.set_major_formatter("{x:,.0f}")
    counts.legend(loc="lower right")
    scores.set(xlim=(0, None), ylabel="CIDEr on COCO, against the starter")
    for axes in (counts, scores):
        axes.set_xlabel("Core-hours for a million photos")
        axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    draw(read_table()).savefig(PICTURE, dpi=100)
