"""Made-up caption outputs."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import KEYWORD_SCORES, KEYWORDS, caption_table_with, with_model_columns
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.config.settings import DecodingSettings
from ray_caption.storage.tables import list_column

RUN_ID, MODEL_ID = "000001-20260101T000000Z", "0123456789abcdef"
PARTS = "out/part-*.parquet"
PART_ROWS = 10_000
_WORDS = pa.array(["".join(letters) for letters in np.random.default_rng(0).choice([*"aeioulmnrst"], (5000, 6))])

Column = Callable[[np.ndarray], pa.Array]
"""From the numbers of some rows to their cells."""


def digits(numbers: np.ndarray) -> pa.Array:
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), 12, "0")


def text(*pieces: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*pieces, "")


def urls(numbers: np.ndarray) -> pa.Array:
    return text("https://photos.invalid/catalogue/2026/", digits(numbers), ".jpg")


def paths(numbers: np.ndarray) -> pa.Array:
    return text("/photo-archive/camera-uploads/", digits(numbers // 10_000), "/IMG_", digits(numbers), ".jpg")


def words(count: int, chance: np.random.Generator) -> pa.Array:
    """A few are common, and most are rare."""
    return _WORDS.take((chance.zipf(1.2, count) - 1) % len(_WORDS))


def sentences(count: int, chance: np.random.Generator) -> pa.Array:
    first, second, third, fourth = (words(count, chance) for _ in range(4))
    return text("a ", first, " ", second, " sitting on a ", third, " near the ", fourth)


def in_parts(numbers: np.ndarray) -> Iterator[np.ndarray]:
    return (numbers[start : start + PART_ROWS] for start in range(0, len(numbers), PART_ROWS))


def write_output(
    folder: Path, numbers: np.ndarray, uris: Column, keywords: bool = True, model_id: str = MODEL_ID, **columns: Column
) -> None:
    """`folder/out`. Each caption ends in its row's number, so a wrong match shows, and no two are alike."""
    Recipe(models=[model_id], names=[], decoding=DecodingSettings()).save(str(folder / "out" / RECIPE_FILE))
    table = caption_table_with(str(folder / "out"), [])
    table = with_model_columns(table, [KEYWORDS, KEYWORD_SCORES] if keywords else [])
    chance = np.random.default_rng(0)
    for part, some in enumerate(in_parts(numbers)):
        count = len(some)
        same = {"model_id": model_id, "run_id": RUN_ID, "source_version": "2400000-1767225600000000000"}
        cells = {name: pa.repeat(value, count) for name, value in same.items()} | {
            "uri": uris(some),
            "caption": text("a brown dog runs on the ", words(count, chance), " with ", digits(some)),
            "score": -chance.random(count),
            "confidence": chance.uniform(0.01, 1, count),
            "topics": list_column(words(5 * count, chance), 5),
            "keywords": list_column(words(5 * count, chance), 5),
            "keyword_scores": list_column(pa.array(chance.random(5 * count)), 5),
        }
        cells |= {name: column(some) for name, column in columns.items()}
        table.write_part(table.part_path(RUN_ID, part), pa.table(cells))
