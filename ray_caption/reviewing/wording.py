"""A review's report in sentences, which the page and the terminal share."""

from collections.abc import Iterator
from typing import Any

from ray_caption.progress import counted


def _rate(found: dict[str, Any]) -> str:
    if not found["judged"]:
        return ""
    if found["low"] == found["high"]:
        return _percent(found["share"])
    return f"{_percent(found['share'])} ({_percent(found['low'])} to {_percent(found['high'])})"


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def in_words(report: dict[str, Any]) -> dict[str, Any]:
    """`bands` has rows of a table: the confidence, the number of captions, those judged, and the error rate."""
    bands = [
        [f"{each['from']:g} to {each['to']:g}", f"{each['captions']:,}", f"{each['judged']:,}", _rate(each)]
        for each in report["by_confidence"]
    ]
    comparison = list(_comparison(report["comparison"])) if report["comparison"] else []
    return {"overall": list(_overall(report)), "bands": bands, "cuts": list(_cuts(report)), "comparison": comparison}


def _overall(report: dict[str, Any]) -> Iterator[str]:
    overall = report["overall"]
    yield f"Wrong: {_rate(overall)}" if overall["judged"] else "Nothing has been judged yet."
    skipped = f", and {report['skipped']:,} skipped" if report["skipped"] else ""
    interval = " Intervals are 95%." if overall["judged"] else ""
    yield f"{overall['judged']:,} of the model's {counted(overall['captions'], 'caption')} judged{skipped}.{interval}"
    if report["owed"] and overall["judged"]:
        yield f"The output has changed. Judge {report['owed']:,} more for the sample to be uniform again."


def _cuts(report: dict[str, Any]) -> Iterator[str]:
    def outcome(cut: dict[str, Any]) -> str:
        kept = _percent(cut["captions"] / report["overall"]["captions"])
        return f"--min-confidence {cut['min_confidence']:g} keeps {kept} of the captions, with {_rate(cut)} wrong."

    cut, sure = report["cut"], report["sure_cut"]
    if cut is None:
        yield f"No cut is known to give {_percent(report['wanted'])}. Judge more captions, or allow more errors."
        return
    yield outcome(cut)
    if sure is None:
        yield "Judge more captions to be sure of that rate."
    elif sure != cut:
        yield f"To be sure: {outcome(sure)}"


def _comparison(found: dict[str, Any]) -> Iterator[str]:
    wins = found["wins"]
    losses = wins["judged"] - wins["count"]
    yield f"Better: this output {wins['count']:,}, the other {losses:,}, neither {found['ties']:,}."
    if wins["judged"]:
        verdict = "This one" if wins["low"] > 0.5 else "The other" if wins["high"] < 0.5 else "So far, neither"
        yield f"This output wins {_rate(wins)} of those with a winner. {verdict} is clearly better."
    yield f"Their captions differ for {found['differing']:,} of the {counted(found['shared'], 'photo')} that both have."
