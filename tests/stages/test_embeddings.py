import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.captioners.predictors import CaptionPredictor
from tests.support import local
from tests.support.scenes import SCENES, scene_bytes, write_dataset, write_photos


def test_an_embedding_is_the_unit_mean_of_the_grid_that_extract_stores(caption, tiny_backbone, tmp_path, monkeypatch):
    ray_caption.prepare(write_dataset(tmp_path / "data", 6, 2), tmp_path / "work", min_count=1)
    local.extract(tmp_path / "work", backbone=tiny_backbone)
    (tmp_path / "data/photos/bad.jpg").touch()
    passes, decode = [], CaptionPredictor._results
    monkeypatch.setattr(CaptionPredictor, "_results", lambda *arguments: passes.append(1) or decode(*arguments))
    caption(tmp_path / "data/photos", tmp_path / "out", embeddings=True)
    vectors = pd.read_parquet(tmp_path / "out").set_index("uri").embedding
    assert (vectors.count(), len(vectors), len(passes)) == (8, 9, 1)
    for row in pd.read_parquet(next(tmp_path.glob("work/features/*/"))).itertuples():
        mean = np.frombuffer(row.grid, "<f2").reshape(row.shape).astype(float).mean(axis=0)
        assert vectors[row.uri] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-3)


def test_an_output_gains_them_by_an_upgrade_and_keeps_them(caption, tmp_path):
    paths = list(write_photos(tmp_path / "photos", range(3)))
    pd.DataFrame({"uri": paths[:2], "embedding": ["a", "b"]}).to_csv(tmp_path / "list.csv", index=False)
    caption(tmp_path / "list.csv", tmp_path / "out")
    with pytest.raises(InputError, match="embeddings.*upgrade=True"):
        caption(tmp_path / "list.csv", tmp_path / "out", embeddings=True)
    caption(tmp_path / "list.csv", tmp_path / "out", embeddings=True, upgrade=True)
    assert caption(tmp_path / "photos", tmp_path / "out").succeeded == 1
    ray_caption.export(tmp_path / "out", dest=tmp_path / "all.parquet")
    for rows in map(pd.read_parquet, (tmp_path / "out", tmp_path / "all.parquet")):
        assert rows.caption_embedding.count() == 3 and sorted(rows.embedding.dropna()) == ["a", "b"]


def test_the_manuals_search_finds_the_same_scene_and_a_copy(caption, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes = write_photos(tmp_path / "photos", range(2 * len(SCENES)))
    (tmp_path / "photos/copy.jpg").write_bytes(scene_bytes(5))
    caption("photos", "captions", embeddings=True)
    manual, found = (Path(__file__).parents[2] / "docs/platform.md").read_text(), {}
    exec(re.search(r"## Embeddings.*?```python\n(.*?)```", manual, re.DOTALL)[1], found)
    best, second = found["similar"].uri[:2]
    assert Path(best).name == "0.jpg" and scenes[second].endswith(scenes[best].split()[-1])
    assert {"5.jpg", "copy.jpg"} in [{Path(uri).name for uri in pair} for pair in found["duplicates"]]
