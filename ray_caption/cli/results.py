"""Results out, on standard output."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from ray_caption.progress import counted, log, model_labelled_note, upper_bound_note

if TYPE_CHECKING:
    from ray_caption.stages.estimate import Estimate
    from ray_caption.stages.prepare import CorpusSummary
    from ray_caption.stages.topics import TopicSummary
    from ray_caption.stages.train import TrainingSummary
    from ray_caption.stages.tune import SearchSummary

_TRIALS_SHOWN = 10


def printable(text: str) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show(kind: str, result: Any) -> None:
    """Print a stage's result. The batch stages have none here: they close with a summary of their own."""
    for line in _LAYOUTS[kind](result) if kind in _LAYOUTS else []:
        print(line if kind == "json" else printable(line), flush=True)


def as_json(result: Any) -> Any:
    """The fields of a stage's result, which is a dataclass or a pydantic model."""
    return vars(result) if dataclasses.is_dataclass(result) else result.model_dump(mode="json")


def show_estimate(found: "Estimate", most: int) -> None:
    _show_rows(found.sample[:most], "confidence", found.min_confidence)
    redone = [
        {"uri": row["uri"], "caption": row["fallback_caption"], "error": row["fallback_error"], "confidence": None}
        for row in found.sample
        if "fallback_caption" in row
    ]
    if redone and most:
        print("The fallback's captions:", flush=True)
        _show_rows(redone[:most], "confidence", found.min_confidence)
    show("estimate", found)


def show_captions(output: str, most: int) -> None:
    from ray_caption.artifacts.caption_output import confidence_column, open_output

    table, recipe = open_output(output)
    confidence = confidence_column(table.schema)
    rows: list[dict[str, Any]] = []
    for part in table.read(["uri", "caption", "error", confidence]) if most else []:
        rows += part.sort_by("uri").slice(0, most + 1).to_pylist()
        if len(rows) > most:
            break
    _show_rows(rows[:most], confidence, recipe.min_confidence)
    if len(rows) > most:
        log.info("For all the captions: ray-caption export %s -o exported.csv", output)


def _show_rows(rows: list[dict[str, Any]], confidence: str, min_confidence: float) -> None:
    from ray_caption.sources.uris import image_name

    names = [printable(image_name(row["uri"])) for row in rows]
    for name, row in zip(names, rows, strict=True):
        text = row["caption"] if row["caption"] is not None else f"[{row['error']}]"
        if row[confidence] is not None and row[confidence] < min_confidence:
            text += f"  [doubtful: {row[confidence]:.2f}]"
        print(f"{name:{max(map(len, names))}}  {printable(text)}", flush=True)


def _splits(images: dict[str, int]) -> str:
    each = ", ".join(f"{count:,} {split}" for split, count in images.items())
    return f"{counted(sum(images.values()), 'image')} ({each})"


def _corpus(summary: "CorpusSummary") -> Iterator[str]:
    yield f"{_splits(summary.images)}, {counted(summary.captions, 'caption')}"
    if summary.corrections:
        yield f"People's corrections: {summary.corrections:,} of those captions"
    if summary.teachers:
        yield f"Some or all captions are model-labelled, by {', '.join(summary.teachers)}"
    yield f"Vocabulary: {counted(summary.words, 'word')}, which make up {summary.known_share:.0%} of the training text"
    yield f"Words fit to be topics: {len(summary.topics):,}, such as {', '.join(summary.topics[:8])}"
    if summary.names:
        yield f"Names that keep their capitals: {len(summary.names):,}, such as {', '.join(summary.names[:8])}"
    yield f"Images left out: {', '.join(f'{count:,} {cause}' for cause, count in summary.dropped.items()) or 'none'}"


def _topics(summary: "TopicSummary") -> Iterator[str]:
    yield f"{counted(len(summary.words), 'topic word')}, such as {', '.join(summary.words[:10])}"
    for split, score in summary.scores.items():
        yield f"Best 5 topics, {split}: {_quality(score)}{upper_bound_note(summary.upper_bound)}"


def _quality(score: dict[str, float]) -> str:
    return f"precision {score['precision']:.3f}, recall {score['recall']:.3f}, F1 {score['f1']:.3f}"


def _analysis(found: dict[str, Any]) -> Iterator[str]:
    (low, high), note = found["cider_interval"], upper_bound_note(found["upper_bound"])
    images = counted(len(found["captions"]), f"{found['split']} image")
    yield f"CIDEr on {images}: {found['cider']:.3f} (95%: {low:.3f} to {high:.3f}){note}"
    if found["topics"]:
        yield f"Topics: {_quality(found['topics'])}{note}"
    words = list(found["gate_by_word"].items())
    gates = {"by class": found["gate_by_class"].items(), "highest": words[:10], "lowest": words[:-11:-1]}
    for label, means in gates.items():
        if means:
            yield f"Gate, {label}: {', '.join(f'{name} {mean:.2f}' for name, mean in means)}"


def _cider(score: float | None) -> str:
    return "no validation score" if score is None else f"validation CIDEr {score:.3f}"


def _training(summary: "TrainingSummary") -> Iterator[str]:
    score = _cider(summary.validation_cider) + upper_bound_note(summary.upper_bound)
    score += model_labelled_note(summary.teachers)
    best = f"Best epoch {summary.best_epoch} of {summary.epochs}" if summary.best_epoch else "The start is best"
    yield f"{best}, {score}: {summary.model}"


def _search(summary: "SearchSummary") -> Iterator[str]:
    names = [name for name in summary.trials[0] if name != "error"]
    lines = [[name.rpartition(".")[2] for name in names]]
    lines += [["" if row[name] is None else str(row[name]) for name in names] for row in summary.trials[:_TRIALS_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
    spent = (
        f"{counted(len(summary.trials), 'trial')} and {counted(sum(row['epochs'] for row in summary.trials), 'epoch')}"
    )
    yield f"Best of {spent}, {_cider(summary.validation_cider)}{upper_bound_note(summary.upper_bound)}: {summary.model}"
    yield f"To train with its settings: ray-caption run {summary.job_file}"


def _scores(scores: dict[str, float]) -> Iterator[str]:
    width = max(map(len, scores))
    for name, value in scores.items():
        yield f"{name:{width}} {value if isinstance(value, int) else format(value, '.4f')}"


def _batch_progress(table: dict[str, Any]) -> str:
    run = table["last_run"]
    parts = [table["state"], f"{table['succeeded']:,} done"]
    if table.get("doubtful"):
        parts[-1] += f" ({table['doubtful']:,} doubtful)"
    parts += [f"{count:,} {kind}" for kind, count in table["failures"].items()]
    if table["left"]:
        parts.append(f"{table['left']:,} left")
    if table["awaiting_upgrade"]:
        parts.append(f"{table['awaiting_upgrade']:,} to upgrade")
    if table["state"] == "running" and run and run["images_per_second"]:
        parts.append(f"{run['images_per_second']:,.1f}/s")
    return ", ".join(parts) + (f" (run {run['run_id']})" if run else "")


def _run_details(table: dict[str, Any]) -> Iterator[str]:
    run = table["last_run"]
    if run is None:
        return
    details = {"started": run["started_at"], "ended": run["ended_at"], "precision": run["precision"]}
    details["last commit"] = None if run["ended_at"] else run["committed_at"]
    details["time left"] = table["seconds_left"] and timedelta(seconds=table["seconds_left"])
    yield "Last run: " + ", ".join(f"{name} {value}" for name, value in details.items() if value)
    if table["cause"]:
        yield f"Cause: {table['cause']}"
    if run["still_listing"]:
        yield "The listing had not ended, so more may be left."
    if run["partial"]:
        yield "It took only a part of the input."


def _estimate(found: "Estimate") -> Iterator[str]:
    yield f"{counted(found.listed, 'image')}, of which {found.planned:,} are to be captioned"
    if not found.tried:
        return
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in found.failures.items())
    yield f"Would fail: {found.failed_share:.1%}, by a sample of {found.tried:,}" + (f" ({kinds})" if kinds else "")
    doubtful = "this model gives no confidence" if found.doubtful_share is None else f"{found.doubtful_share:.1%}"
    yield f"Would be doubtful: {doubtful}"
    if found.fallback_share:
        yield f"Would go to the fallback: {found.fallback_share:.1%}"
    yield f"Time: {found.hours:,.2f} hours ({timedelta(seconds=round(found.hours * 3600))})"
    yield f"Storage: {decimal(found.storage_bytes)}"
    if found.input_tokens:
        yield f"Tokens: {found.input_tokens:,} in, {found.output_tokens:,} out"
    if found.cost is not None:
        yield f"Cost: {found.cost:,.2f}"


def _status(status: dict[str, Any]) -> Iterator[str]:
    if status["kind"] == "captions":
        model = f"{status['model_id']} ({status['model']})" if status["model_id"] else "(not yet recorded)"
        model += upper_bound_note(status["upper_bound"])
        yield f"Captions by model {model}: {_batch_progress(status)}"
        if fallback := status["fallback"]:
            yield f"Of those, by the fallback {fallback['model_id']} ({fallback['model']}): {fallback['rows']:,}"
        yield from _run_details(status)
        return
    yield f"Corpus: {_splits(status['images'])}"
    for name, features in status["features"].items():
        yield f"Features {name}, {features['backbone']}: {_batch_progress(features)}"
    for name, topics in status["topics"].items():
        words = counted(topics["words"], "word")
        yield f"Topics {name}: {topics['source']}, {words}, from features {topics['features']}"
    for name, run in status["runs"].items():
        epochs = f"epoch {run['epochs']}/{run['planned_epochs']}"
        score = _cider(run["validation_cider"]) + upper_bound_note(run["upper_bound"])
        yield f"Run {name}: {run['state']}, {epochs}, {score}"
    for name, search in status["searches"].items():
        trials = ", ".join(f"{count} {state}" for state, count in search["trials"].items()) or "no"
        yield f"Search {name}: {search['state']}, {trials} trials, {_cider(search['validation_cider'])}"


def _problems(by_kind: dict[str, list[str]]) -> Iterator[str]:
    for kind, problems in by_kind.items():
        yield from (f"{kind}: {problem}" for problem in problems or ["No problem was found."])


_LAYOUTS: dict[str, Callable[[Any], Iterator[str]]] = {
    "prepare": _corpus,
    "topics": _topics,
    "train": _training,
    "tune": _search,
    "evaluate": _scores,
    "analyse": _analysis,
    "estimate": _estimate,
    "status": _status,
    "check": _problems,
    "json": lambda result: iter([json.dumps(result, indent=1, default=as_json)]),
}
