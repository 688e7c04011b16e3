"""Paired runs: contenders take turns, each in a fresh process, so that a slow spell of the machine hits them all."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

from ray_caption.progress import Meter


class Clock:
    """Notes progress, and gives the steady rate: the slope over the middle of the run."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def add(self, count: int) -> None:
        self.marks.append((time.monotonic(), count + (self.marks[-1][1] if self.marks else 0)))

    def follow_meter(self, label: str) -> None:
        """Take the marks from the product's own progress meter."""
        update = Meter.update

        def noting(meter: Meter, done: int, note: str = "") -> None:
            if meter.label == label:
                self.marks.append((time.monotonic(), done))
            update(meter, done, note)

        Meter.update = noting

    def rate(self) -> float:
        total = self.marks[-1][1]
        return float(
            np.polyfit(*zip(*[m for m in self.marks if 0.2 * total <= m[1] <= 0.92 * total], strict=True), 1)[0]
        )


def in_fresh_process(function: str, *arguments: object) -> float:
    """Call `module:function`, which returns a number."""
    script = "import json, pkgutil, sys; print(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])))"
    command = [sys.executable, "-c", script, function, json.dumps(arguments, default=str)]
    return float(subprocess.check_output(command).split()[-1])


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            figures[name].append(run())
    for name, values in figures.items():
        print(f"{name}: {statistics.median(values):.1f} {unit} ({min(values):.1f} to {max(values):.1f})", flush=True)
    return figures


def print_ratio(figures: Mapping[str, list[float]], above: str, below: str) -> None:
    ratios = [first / second for first, second in zip(figures[above], figures[below], strict=True)]
    print(f"{above} / {below}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
