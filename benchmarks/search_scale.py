"""What `search` and the first step of `duplicates` cost in a large output, against a plain NumPy scan.

OMP_NUM_THREADS=1 python -m benchmarks.search_scale FOLDER 100000 1000000

FOLDER is from `benchmarks.collection`. The rows are synthetic: each is a real photo's, with its vector moved at random
in the directions in which real ones vary. The planted copies and their originals are among them as they are. All times
are CPU seconds.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa

import ray_caption
from benchmarks.search import queries
from ray_caption.artifacts.caption_output import open_output
from ray_caption.retrieval.copies import LEAST_EMBEDDING_COSINE
from ray_caption.retrieval.index import open_index
from ray_caption.retrieval.neighbours import near_pairs, shortened, unit
from ray_caption.retrieval.queries import text_vector
from ray_caption.retrieval.ranking import by_vector
from ray_caption.storage.tables import list_column

NOISE = 0.5
"""Two rows of one photo then have a cosine of about 0.9, as look-alikes do."""


def vectors_of(rows: pa.Table) -> np.ndarray:
    column = rows["embedding"].combine_chunks()
    return column.flatten().to_numpy().reshape(len(column), -1)


def make_up(real: Path, output: Path, count: int, planted: list[str]) -> None:
    """A row's `uri` is its number. The planted ones come first."""
    shutil.copytree(real, output, ignore=shutil.ignore_patterns("part-*", "_provenance"))
    (rows,), (table, _) = open_output(real)[0].read(), open_output(real)
    table = type(table)(str(output), table.schema)
    vectors, random, uris = vectors_of(rows), np.random.default_rng(0), rows["uri"].to_pylist()
    variances, axes = np.linalg.eigh(np.cov(vectors.T))
    spread = (NOISE * axes * np.sqrt(variances.clip(0))).T.astype(np.float32)
    first = [uris.index(uri) for uri in planted]
    others = np.setdiff1d(np.arange(len(rows)), first)
    for number, start in enumerate(range(0, count, table.rows_per_part)):
        sources = random.choice(others, table.rows_per_part)
        made = unit(vectors[sources] + random.standard_normal((len(sources), len(spread)), np.float32) @ spread)
        if not number:
            sources[: len(first)], made[: len(first)] = first, vectors[first]
        part = rows.drop_columns(["uri", "embedding"]).take(sources)
        part = part.append_column("uri", pa.array([f"/photos/{start + row}" for row in range(len(part))]))
        made = made.astype(np.float16).astype(np.float32)
        part = part.append_column("embedding", list_column(pa.array(made.ravel()), made.shape[1]))
        table.write_part(table.part_path(rows["run_id"][0].as_py(), number), part)


def seconds(call: Callable, *arguments: object) -> float:
    started = time.process_time()
    call(*arguments)
    return time.process_time() - started


def in_a_process(*arguments: object) -> str:
    """With its peak of memory. This process must still be small, as a child starts with its parent's peak."""
    _, status, used = os.wait4(
        subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL).pid, 0
    )
    assert status == 0
    return f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 2**20:.2f} GB"


def report_commands(output: Path, texts: list[str]) -> None:
    command = ["-m", "ray_caption", "search", output]
    print("  The first command, which builds the index:", in_a_process(*command, texts[0]))
    print("  A command with a text from before:", in_a_process(*command, texts[0]))
    print("  A command with a new text:", in_a_process(*command, f"{time.time_ns() % 10**6} dogs"))
    many = f"import ray_caption\nfor text in {[str(time.time_ns()), *texts]}: ray_caption.search({str(output)!r}, text)"
    print(f"  A process with {len(texts) + 1} queries, one of them new:", in_a_process("-c", many), flush=True)


def report_queries(output: Path, texts: list[str]) -> None:
    vectors, found, ours, theirs = (
        np.concatenate(list(map(vectors_of, open_output(output)[0].read(["embedding"])))),
        0,
        [],
        [],
    )
    ray_caption.search(output, texts[0])
    for text in texts:
        with open_index(output) as index:
            query = text_vector(index.model_folder, text)
            picked = {int(Path(match["uri"]).name) for match in by_vector(index, query, 10)}
        started = time.process_time()
        best = np.argpartition(vectors @ query, -10)[-10:]
        theirs.append(time.process_time() - started)
        found += len(picked.intersection(best.tolist()))
    ours = [seconds(ray_caption.search, output, text) for text in texts]
    ours, theirs = np.median(ours), np.median(theirs)
    print(f"  A warm `search`: {1000 * ours:.1f} ms. The scan: {1000 * theirs:.1f} ms. Ratio: {ours / theirs:.3f}")
    fresh = np.median([seconds(ray_caption.search, output, f"{text} {time.time_ns() % 10**6}") for text in texts[:9]])
    print(f"  With a text that must first be encoded, which the scan would need too: {1000 * fresh:.0f} ms")
    flat = faiss.IndexFlatIP(vectors.shape[1])
    flat.add(vectors)
    print(
        f"  Against FAISS's flat index: {ours / np.median([seconds(flat.search, query[None], 10) for _ in texts]):.3f}"
    )
    print(f"  Before the bonus for words, it has {found / len(texts) / 10:.1%} of the scan's top ten", flush=True)


def report_pairs(output: Path, planted: int) -> None:
    started = time.process_time()
    with open_index(output) as index:
        pairs = near_pairs(shortened(index.vectors), LEAST_EMBEDDING_COSINE)
    took, found = (
        time.process_time() - started,
        np.sum((pairs[:, 0] < planted) & (pairs[:, 1] - pairs[:, 0] == planted)),
    )
    print(
        f"  Pairs for `duplicates`: {len(pairs):,} in {took:.1f} s, with {found} of the {planted} planted", flush=True
    )


def main(folder: Path, counts: list[int]) -> None:
    truth = json.loads((folder / "truth.json").read_text())
    texts, copies = list(queries(truth["photos"])[0]), [copy for copy in truth["copies"] if not copy["tuning"]]
    for count in counts:
        output = folder / f"rows-{count}"
        if not output.exists():
            make_up(folder / "captions", output, count, [copy[key] for key in ("of", "uri") for copy in copies])
        print(f"{count:,} rows")
        report_commands(output, texts)
    for count in counts:
        print(f"{count:,} rows")
        report_queries(folder / f"rows-{count}", texts)
        report_pairs(folder / f"rows-{count}", len(copies))


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
