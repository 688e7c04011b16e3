"""Joins, table exports, `status`, the gallery and `review`, against DuckDB and Polars."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import ray_caption
from benchmarks.breadth.contest import Case, Contest, duckdb, ours, polars
from benchmarks.breadth.inputs import PARTS, digits, in_parts, paths, text, urls, write_output

_OURS = ["ours.*", ".ours.*"]


def _count_rows(path: Path) -> int:
    if path.suffix == ".parquet":
        return pq.read_metadata(path).num_rows
    with open(path, "rb") as file:
        return sum(1 for _ in file) - (path.suffix == ".csv")


@contextmanager
def _join(folder: Path, rows: int, keywords: bool) -> Iterator[Contest]:
    """A shuffled catalogue. The peers' joins are plain: they keep no order, and take each cell as it is spelled."""
    uris = paths if keywords else urls
    write_output(folder, np.arange(rows), uris, keywords)
    order = np.random.default_rng(0).permutation(rows)
    with open(folder / "catalogue.csv", "w") as catalogue:
        catalogue.write("sku,image_url,title\n")
        for some in in_parts(order):
            title = ',"A thing, 12"" wide"\n' if keywords else ",A thing\n"
            catalogue.writelines(text(digits(some), ",", uris(some), title).to_pylist())

    def check() -> None:
        as_text = pyarrow.csv.ConvertOptions(column_types={"sku": pa.string()}, include_columns=["sku", "caption"])
        done = 0
        for batch in pyarrow.csv.open_csv(folder / "ours.csv", convert_options=as_text):
            wanted = digits(order[done : done + len(batch)])
            assert batch["sku"] == wanted == pc.utf8_slice_codeunits(batch["caption"], -12)
            done += len(batch)
        assert done == _count_rows(folder / "duckdb.csv") == _count_rows(folder / "polars.csv") == rows

    lists = ", o.keywords, o.keyword_scores" * keywords
    query = f"""COPY (SELECT c.*, o.caption, o.confidence, o.error, o.model_id{lists}
        FROM read_csv('catalogue.csv', all_varchar = true) c LEFT JOIN '{PARTS}' o ON c.image_url = o.uri
        ) TO 'duckdb.csv'"""
    lists = ", pl.col('keywords', 'keyword_scores').cast(pl.List(pl.String)).list.join('; ')" * keywords
    script = f"""out = pl.scan_parquet('{PARTS}').select('uri', 'caption', 'confidence', 'error', 'model_id'{lists})
catalogue = pl.scan_csv('catalogue.csv', infer_schema=False)
catalogue.join(out, left_on='image_url', right_on='uri', how='left').sink_csv('polars.csv')"""
    yield Contest(
        ours(folder, "export", "out", "--join", "catalogue.csv", "-o", "ours.csv", clears=_OURS),
        {"DuckDB": duckdb(folder, query, ["duckdb.csv"]), "Polars": polars(folder, script, ["polars.csv"])},
        check,
    )


@contextmanager
def _export(folder: Path, rows: int, format: str) -> Iterator[Contest]:
    write_output(folder, np.arange(rows), paths)
    options = {"csv": "FORMAT csv", "jsonl": "FORMAT json", "parquet": "FORMAT parquet, COMPRESSION zstd"}[format]
    flat = ".with_columns(pl.selectors.list().cast(pl.List(pl.String)).list.join('; '))"  # Its CSV takes no lists.
    sink = {"csv": f"{flat}.sink_csv", "jsonl": ".sink_ndjson", "parquet": ".sink_parquet"}[format]

    def check() -> None:
        assert {_count_rows(folder / f"{name}.{format}") for name in ("ours", "duckdb", "polars")} == {rows}

    peers = {
        "DuckDB": duckdb(folder, f"COPY (FROM '{PARTS}') TO 'duckdb.{format}' ({options})", ["duckdb.*"]),
        "Polars": polars(folder, f"pl.scan_parquet('{PARTS}'){sink}('polars.{format}')", ["polars.*"]),
    }
    yield Contest(ours(folder, "export", "out", "-o", f"ours.{format}", clears=_OURS), peers, check)


@contextmanager
def _status(folder: Path, rows: int) -> Iterator[Contest]:
    write_output(folder, np.arange(rows), paths)
    query = f"""SELECT error_kind, count(*), count_if(confidence < 0.5), count_if(run_id < '000001')
        FROM '{PARTS}' GROUP BY error_kind"""

    def check() -> None:
        assert ray_caption.status(folder / "out")["succeeded"] == rows

    yield Contest(ours(folder, "status", "out"), {"DuckDB": duckdb(folder, query)}, check)


@contextmanager
def _gallery(folder: Path, rows: int) -> Iterator[Contest]:
    """No tool makes such a page. The baseline only works out its figures and picks its rows. No photo exists."""
    write_output(folder, np.arange(rows), paths)
    commonest = "SELECT word, count(*) AS n FROM (SELECT {} AS word FROM out) GROUP BY word ORDER BY n DESC LIMIT 15"
    queries = [
        f"CREATE VIEW out AS FROM '{PARTS}'",
        "SELECT error_kind, count(*), count_if(confidence < 0.5), approx_count_distinct(caption) FROM out GROUP BY ALL",
        *map(commonest.format, ["caption", "unnest(topics)", "unnest(keywords)"]),
        "FROM out ORDER BY hash(uri) LIMIT 48",
        "FROM out ORDER BY confidence, score LIMIT 24",
    ]
    copies = [f"COPY ({query}) TO 'duckdb{number}.json'" for number, query in enumerate(queries[1:])]

    def check() -> None:
        assert f"{rows:,}" in (folder / "ours.html").read_text()

    peers = {"Its figures alone, in DuckDB": duckdb(folder, ";".join([queries[0], *copies]), ["duckdb*"])}
    yield Contest(ours(folder, "export", "out", "-o", "ours.html", clears=_OURS), peers, check)


@contextmanager
def _review(folder: Path, rows: int) -> Iterator[Contest]:
    """Up to the moment at which its page can be served. The baseline puts the same rows in a sample's order."""
    write_output(folder, np.arange(rows), paths)
    query = f"CREATE TABLE sample AS SELECT uri, source_version, caption, confidence FROM '{PARTS}' ORDER BY md5(uri)"

    def check() -> None:
        with ray_caption.review(folder / "out", serve=False) as review:
            assert review.report()["overall"]["captions"] == rows

    yield Contest(ours(folder, "review", "out", "--report"), {"DuckDB": duckdb(folder, query)}, check)


CASES = [
    Case("join", "`export --join`", (10_000, 1_500_000), "rows", functools.partial(_join, keywords=False)),
    Case(
        "join-keywords",
        "`export --join`, with keywords, paths and quoted cells",
        (300_000,),
        "rows",
        functools.partial(_join, keywords=True),
    ),
    *(
        Case(format, f"`export` to {title}", (1000, 300_000), "rows", functools.partial(_export, format=format))
        for format, title in {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}.items()
    ),
    Case("status", "`status`", (1000, 1_000_000), "rows", _status),
    Case("gallery", "The gallery", (1000, 300_000), "rows", _gallery),
    Case("review", "Opening a `review`", (1000, 1_000_000), "rows", _review),
]
