"""Time each feature beside its peers, in paired runs, and print one table. A ratio below 1 means that ours is faster.

python -m benchmarks.breadth
python -m benchmarks.breadth join --size 10000000 --rounds 1

It needs the extras `dev` and `bench`, and the programs exiftool, java and img2dataset on the PATH. img2dataset wants
an older webdataset than the tests do, so give it an environment of its own: `pipx install img2dataset`.
Daft wants an older pyarrow: `pip install --target DIR daft`, and name DIR in BENCHMARK_DAFT.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.breadth import annotations, learning, models, photos, planning, tables
from benchmarks.breadth.contest import Case, Usage

_FAMILIES = (tables, planning, annotations, photos, models, learning)
CASES = {case.name: case for family in _FAMILIES for case in family.CASES}
_HEADINGS = ("Feature", "Size", "Peer", "Our seconds", "Ours / peer", "The same in CPU time", "Our peak, MB")


def _ratio(ours: Sequence[float | None], theirs: Sequence[float | None]) -> str:
    ratios = [above / below for above, below in zip(ours, theirs, strict=True) if above and below]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _run(case: Case, size: int, rounds: int) -> None:
    """The contenders take turns, so that a slow spell of the machine hits them all."""
    with tempfile.TemporaryDirectory() as folder, case.set_up(Path(folder).resolve(), size) as contest:
        contenders = [contest.ours, *contest.peers.values()]
        turns = [[run() for run in contenders] for _ in range(rounds)]
        contest.check()
    ours, *peers = (Usage(*zip(*runs, strict=True)) for runs in zip(*turns, strict=True))
    seconds, peak = statistics.median(ours.seconds), max(each or 0 for each in ours.megabytes)
    for name, peer in zip(contest.peers, peers, strict=True):
        ratios = _ratio(ours.seconds, peer.seconds), _ratio(ours.cpu_seconds, peer.cpu_seconds)
        _print_row(
            [case.feature, f"{size:,} {case.unit}", name, f"{seconds:.3g}", *ratios, f"{peak:,.0f}" * bool(peak)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default, all of: {', '.join(CASES)}")
    parser.add_argument("--size", type=int, action="append", help="in place of the case's own; may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    _print_row(_HEADINGS)
    _print_row(["---"] * len(_HEADINGS))
    for name in options.cases or CASES:
        for size in options.size or CASES[name].sizes:
            _run(CASES[name], size, options.rounds)


if __name__ == "__main__":
    main()
