"""A search's ranked table, and its plot."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ray_caption.artifacts.search import Search
from ray_caption.exports.tables import csv_lines

_COLOURS = {"finished": "#0072b2", "stopped": "#999999", "unfinished": "#e69f00", "failed": "#d55e00"}
_BEST = "#009e73"


def trial_rows(search: Search) -> list[dict[str, Any]]:
    return [
        {"rank": rank, "trial": trial.number, "state": trial.state, "epochs": len(trial.curve)}
        | {"validation_cider": trial.score and round(trial.score, 4), **trial.values, "error": trial.error}
        for rank, trial in enumerate(search.ranked(), 1)
    ]


def trial_table(search: Search) -> bytes:
    rows = trial_rows(search)
    return csv_lines([*map(dict.keys, rows[:1]), *map(dict.values, rows)])


def trial_plot(search: Search, importances: dict[str, float]) -> bytes:
    figure = Figure((12, max(4.5, 0.3 * len(importances))), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_curves(curves, search)
    bars.barh(list(importances), list(importances.values()), color=_COLOURS["finished"])
    bars.invert_yaxis()
    bars.set(title="Which settings mattered", xlabel="Share (PED-ANOVA); rough with few trials")
    if not importances:
        bars.text(0.5, 0.5, "Too few trials to tell", ha="center", transform=bars.transAxes)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _draw_curves(axes: Axes, search: Search) -> None:
    best = search.best
    for trial in reversed([trial for trial in search.ranked() if trial.curve]):
        label, colour = ("best", _BEST) if trial is best else (trial.state, _COLOURS[trial.state])
        axes.plot(range(1, len(trial.curve) + 1), trial.curve, ".-", color=colour, label=label)
        axes.annotate(f" {trial.number}", (len(trial.curve), trial.curve[-1]), va="center", fontsize=8)
    lines, labels = axes.get_legend_handles_labels()
    by_label = dict(zip(labels, lines, strict=True))
    if by_label:
        axes.legend(by_label.values(), by_label, loc="lower right")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Trials", xlabel="Epoch", ylabel="Validation CIDEr")
