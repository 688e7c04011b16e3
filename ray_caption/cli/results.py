"""Results out, on standard output."""

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ray_caption.progress import counted, log

if TYPE_CHECKING:
    from ray_caption.stages.prepare import CorpusSummary
    from ray_caption.stages.topics import TopicSummary
    from ray_caption.stages.train import TrainingSummary


def printable(text: str) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show(kind: str, result: Any) -> None:
    """Print a stage's result. The batch stages have none here: they close with a summary of their own."""
    for line in _LAYOUTS[kind](result) if kind in _LAYOUTS else []:
        print(line if kind == "json" else printable(line), flush=True)


def show_captions(output: str, most: int) -> None:
    from ray_caption.data.uris import image_name
    from ray_caption.stages.output import open_output

    table, _ = open_output(output)
    rows: list[dict[str, str]] = []
    for part in table.read(["uri", "caption", "error"]) if most else []:
        rows += part.sort_by("uri").slice(0, most + 1).to_pylist()
        if len(rows) > most:
            break
    names = [printable(image_name(row["uri"])) for row in rows[:most]]
    for name, row in zip(names, rows, strict=False):
        text = row["caption"] if row["error"] is None else f"[{row['error']}]"
        print(f"{name:{max(map(len, names))}}  {printable(text)}", flush=True)
    if len(rows) > most:
        log.info("For all the captions: ray-caption export %s --format csv", output)


def _splits(images: dict[str, int]) -> str:
    each = ", ".join(f"{count:,} {split}" for split, count in images.items())
    return f"{counted(sum(images.values()), 'image')} ({each})"


def _corpus(summary: "CorpusSummary") -> Iterator[str]:
    yield f"{_splits(summary.images)}, {counted(summary.captions, 'caption')}, {counted(summary.words, 'word')}"


def _topics(summary: "TopicSummary") -> Iterator[str]:
    yield f"{counted(len(summary.words), 'topic word')}: {', '.join(summary.words[:10])}, ..."
    for split, score in summary.scores.items():
        label = "train, out of fold" if split == "train" else split
        figures = f"precision {score['precision']:.3f}, recall {score['recall']:.3f}, F1 {score['f1']:.3f}"
        yield f"Best 5 topics, {label}: {figures}"


def _cider(score: float | None) -> str:
    return "no validation score" if score is None else f"validation CIDEr {score:.3f}"


def _training(summary: "TrainingSummary") -> Iterator[str]:
    yield f"Best epoch {summary.best_epoch} of {summary.epochs}, {_cider(summary.validation_cider)}: {summary.model}"


def _scores(scores: dict[str, float]) -> Iterator[str]:
    return (f"{name:8} {value:.4f}" for name, value in scores.items())


def _batch_progress(table: dict[str, Any]) -> str:
    run = table["last_run"]
    parts = [table["state"], f"{table['succeeded']:,} done"]
    parts += [f"{count:,} {kind}" for kind, count in table["failures"].items()]
    if table["left"]:
        parts.append(f"{table['left']:,} left")
    if table["awaiting_upgrade"]:
        parts.append(f"{table['awaiting_upgrade']:,} to upgrade")
    if table["state"] == "running" and run and run["images_per_second"]:
        parts.append(f"{run['images_per_second']:,.1f}/s")
    return ", ".join(parts) + (f" (run {run['run_id']})" if run else "")


def _status(status: dict[str, Any]) -> Iterator[str]:
    if status["kind"] == "captions":
        yield f"Captions by model {status['model_id'] or '(not yet recorded)'}: {_batch_progress(status)}"
        return
    yield f"Corpus: {_splits(status['images'])}"
    for name, features in status["features"].items():
        yield f"Features {name}, {features['backbone']}: {_batch_progress(features)}"
    for name, topics in status["topics"].items():
        yield f"Topics {name}: {counted(topics['words'], 'word')}, from features {topics['features']}"
    for name, run in status["runs"].items():
        epochs = f"epoch {run['epochs']}/{run['planned_epochs']}"
        yield f"Run {name}: {run['state']}, {epochs}, {_cider(run['validation_cider'])}"


_LAYOUTS: dict[str, Callable[[Any], Iterator[str]]] = {
    "prepare": _corpus,
    "topics": _topics,
    "train": _training,
    "evaluate": _scores,
    "status": _status,
    "json": lambda result: iter([json.dumps(result, indent=1)]),
}
