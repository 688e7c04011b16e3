"""How many of the five best photos are right, and how many planted copies `duplicates` finds.

python -m benchmarks.search FOLDER

FOLDER is from `benchmarks.collection`. A query is a class of the varied photos, or a phrase that people's captions of
COCO's photos have. A photo is right if it has that class, or if one of its reference captions has the query's words.
"""

import json
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import ray_caption
from ray_caption.retrieval.index import open_index
from ray_caption.retrieval.ranking import by_words
from ray_caption.text.inflection import regular_plural

QUERIES, LEAST_RIGHT, TOP = 50, 5, 5
_PHRASE = re.compile(
    r"\b(?:riding|playing|holding|flying|eating|cutting|wearing|swinging|throwing) (?:an? \w+|\w+ball)"
)


def queries(photos: list[dict]) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """Those to measure with and those to tune on, each with its right photos."""
    texts = {photo["uri"]: "\n".join([photo["label"] or "", *photo["captions"]]).lower() for photo in photos}
    counts = Counter(photo["label"].lower() for photo in photos if photo["label"])
    counts.update(
        phrase for photo in photos if not photo["label"] for phrase in set(_PHRASE.findall(texts[photo["uri"]]))
    )
    names = sorted(name for name, count in counts.items() if count >= LEAST_RIGHT)
    random.Random(0).shuffle(names)

    def right(name: str) -> set[str]:
        pattern = re.compile(rf"\b({re.escape(name)}|{re.escape(regular_plural(name))})\b")
        return {uri for uri, text in texts.items() if pattern.search(text)}

    return {name: right(name) for name in names[:QUERIES]}, {name: right(name) for name in names[QUERIES:]}


def precisions(asked: dict[str, set[str]], find: Callable[[str], list], copies: set[str]) -> dict[str, float]:
    """The planted copies are passed over."""
    best = {name: [match["uri"] for match in find(name) if match["uri"] not in copies][:TOP] for name in asked}
    return {name: len(asked[name].intersection(best[name])) / TOP for name in asked}


def report_search(output: Path, truth: dict) -> None:
    asked, copies = queries(truth["photos"])[0], {copy["uri"] for copy in truth["copies"]}
    with open_index(output) as index:
        words = precisions(asked, lambda name: by_words(index, name, 2 * TOP), copies)
    both = precisions(asked, lambda name: ray_caption.search(output, name, top=2 * TOP), copies)
    for title, found in (("With embeddings", both), ("Words alone", words)):
        print(f"{title}: {sum(found.values()) / len(found):.1%} of the top {TOP} are right, for {len(found)} queries")
    print("Weakest:", {name: share for name, share in both.items() if share < 0.8})


def report_duplicates(output: Path, truth: dict) -> None:
    group_of = {row["uri"]: row["group"] for row in ray_caption.duplicates(output)}
    measured = [copy for copy in truth["copies"] if not copy["tuning"]]
    missed = Counter(copy["edit"] for copy in measured if group_of.get(copy["uri"], -1) != group_of.get(copy["of"]))
    print(f"Found {len(measured) - missed.total()} of {len(measured)} copies. Missed: {dict(missed)}")
    originals, groups = {copy["uri"]: copy["of"] for copy in truth["copies"]}, defaultdict(set)
    for uri, group in group_of.items():
        groups[group].add(originals.get(uri, uri))
    unplanted = [sorted(group) for group in groups.values() if len(group) > 1]
    print(f"{len(unplanted)} of {len(groups)} groups join photos that were not planted as copies. Look at them:")
    print(*(" ".join(group) for group in unplanted), sep="\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for report in (report_search, report_duplicates):
        report(folder / "captions", json.loads((folder / "truth.json").read_text()))
