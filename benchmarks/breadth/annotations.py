"""The commands that read people's captions: `correct`, `prepare` and `evaluate`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.breadth.contest import Case, Contest, Usage, duckdb, ours, python
from benchmarks.breadth.inputs import PARTS, digits, paths, sentences, text, write_output

_CAPTIONS_EACH = 5
_CORRECTED_EVERY = 100
_PYCOCOEVALCAP = """
import json
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

def tokenized(entries):
    by_image = {}
    for entry in entries:
        by_image.setdefault(entry["image_id"], []).append(entry)
    return PTBTokenizer().tokenize(by_image)

truth, guesses = tokenized(json.load(open("truth.json"))["annotations"]), tokenized(json.load(open("results.json")))
scores = {each.method(): each.compute_score(truth, guesses)[0] for each in (Bleu(4), Meteor(), Rouge(), Cider())}
json.dump(scores, open("peer.json", "w"))
"""
_EVALUATE = (
    "import json, ray_caption; json.dump(ray_caption.evaluate('results.json', 'truth.json'), open('ours.json', 'w'))"
)


@contextmanager
def _correct(folder: Path, rows: int) -> Iterator[Contest]:
    """One caption in a hundred is corrected, so each part is written again. The peer keeps no journal."""
    write_output(folder, np.arange(rows), paths)
    chosen = np.arange(0, rows, _CORRECTED_EVERY)
    fixes = pa.table({"uri": paths(chosen), "caption": text("A cat on the mat ", digits(chosen))})
    pyarrow.csv.write_csv(fixes, folder / "fixes.csv")
    query = f"""COPY (SELECT o.* REPLACE (coalesce(f.caption, o.caption) AS caption)
        FROM '{PARTS}' o LEFT JOIN 'fixes.csv' f USING (uri)) TO 'duckdb.parquet' (COMPRESSION zstd)"""

    def correct() -> Usage:
        shutil.rmtree(folder / "copy", ignore_errors=True)
        shutil.copytree(folder / "out", folder / "copy")
        return ours(folder, "correct", "copy", "fixes.csv")()

    def check() -> None:
        for name in ("copy", "duckdb.parquet"):
            captions = pq.read_table(folder / name, columns=["caption"])["caption"].to_pylist()
            assert sum(caption.startswith("A cat") for caption in captions) == len(chosen)

    yield Contest(correct, {"DuckDB": duckdb(folder, query, ["duckdb.*"])}, check)


@contextmanager
def _prepare(folder: Path, images: int) -> Iterator[Contest]:
    """The peer finds the photos, groups the captions, splits the images and counts words. It finds no nouns."""
    names = text("photos/", digits(np.arange(images)), ".jpg")
    (folder / "photos").mkdir()
    for name in names.to_pylist():
        (folder / name).write_text(name)
    captions = text(sentences(_CAPTIONS_EACH * images, np.random.default_rng(0)), ".")
    table = pa.table({"file_name": names.take(np.arange(len(captions)) // _CAPTIONS_EACH), "caption": captions})
    pyarrow.csv.write_csv(table, folder / "table.csv")
    query = r"""CREATE TABLE corpus AS SELECT file_name, list(caption) AS captions, hash(file_name) % 10 > 0 AS train
            FROM 'table.csv' WHERE file_name IN (FROM glob('photos/*')) GROUP BY file_name ORDER BY hash(file_name);
        COPY corpus TO 'duckdb.parquet' (COMPRESSION zstd);
        COPY (SELECT word, count(*) AS uses FROM (
            SELECT unnest(regexp_extract_all(lower(array_to_string(captions, ' ')), '\w+')) AS word FROM corpus
            WHERE train) GROUP BY word HAVING uses >= 5 ORDER BY uses DESC) TO 'duckdb.json'"""

    def check() -> None:
        assert {pq.read_metadata(folder / name).num_rows for name in ("work/corpus.parquet", "duckdb.parquet")} == {
            images
        }

    peers = {"DuckDB": duckdb(folder, query, ["duckdb.*"])}
    yield Contest(ours(folder, "prepare", "table.csv", "-o", "work", clears=["work"]), peers, check)


@contextmanager
def _evaluate(folder: Path, images: int) -> Iterator[Contest]:
    """BLEU, METEOR, ROUGE-L and CIDEr."""
    chance = np.random.default_rng(0)
    references = enumerate(sentences(_CAPTIONS_EACH * images, chance).to_pylist())
    truth = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(images)],
        "annotations": [{"image_id": n // _CAPTIONS_EACH, "id": n, "caption": caption} for n, caption in references],
    }
    results = [{"image_id": n, "caption": caption} for n, caption in enumerate(sentences(images, chance).to_pylist())]
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "results.json").write_text(json.dumps(results))

    def check() -> None:
        own, peer = (json.loads((folder / f"{name}.json").read_text()) for name in ("ours", "peer"))
        wanted = [peer["Bleu"][3], peer["METEOR"], peer["Rouge"], peer["CIDEr"]]
        assert np.allclose([own[name] for name in ("Bleu_4", "METEOR", "ROUGE_L", "CIDEr")], wanted)

    yield Contest(python(folder, _EVALUATE), {"pycocoevalcap": python(folder, _PYCOCOEVALCAP)}, check)


CASES = [
    Case("correct", "`correct`, of 1% of the rows", (1000, 200_000), "rows", _correct),
    Case("prepare", "`prepare`", (500, 50_000), "images", _prepare),
    Case("evaluate", "`evaluate`", (100, 2000), "images", _evaluate),
]
