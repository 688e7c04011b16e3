import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch

from ray_caption.config.settings import TopicSettings
from ray_caption.metrics.scores import topic_quality
from ray_caption.models.topic_extractor import TopicExtractor
from ray_caption.storage.tables import FEATURES, PartTable
from ray_caption.training.data.stores import locate_grids
from ray_caption.training.topics.extractor import TopicTask, train_extractor


def test_training_images_get_topics_from_extractors_that_never_saw_them(tmp_path):
    # The labels are noise, so an extractor can know them only by heart.
    random = np.random.default_rng(0)
    grids, labels = random.normal(size=(120, 2, 256)).astype(np.float16), random.integers(6, size=120)
    table, uris = PartTable(str(tmp_path), FEATURES, rows_per_group=7), [str(n) for n in range(120)]
    rows = {"uri": uris, "grid": [grid.tobytes() for grid in grids], "shape": [[2, 256]] * 120}
    table.write_part(table.part_path("000001-20260101T000000Z", 0), pa.table(rows).take(random.permutation(120)))
    store = locate_grids(table, uris).store
    np.testing.assert_array_equal(store.read(), grids)

    folds = np.concatenate([np.arange(100) % 5, np.full(20, 5)])
    task = TopicTask(store, np.eye(6, dtype=bool)[labels], folds, TopicSettings(learning_rate=0.02))
    result = train_extractor(task, torch.device("cpu"), lambda done, total: None)
    extractor = TopicExtractor(256, 6)
    extractor.load_state_dict(safetensors.torch.load(result.extractor))
    from_all = extractor(torch.tensor(grids).float()).argmax(dim=1).numpy()
    assert (from_all == labels)[:100].mean() > 0.95
    assert (result.best[:, 0] == labels)[:100].mean() < 0.35
    assert result.best[100:, 0].tolist() == from_all[100:].tolist()


def test_topic_quality():
    captions = [["A dog and a cat.", "A dog on grass"], ["Nothing at all"]]
    quality = topic_quality([["dog", "cat"], ["dog", "ball"]], captions, ["dog", "cat", "ball", "grass"])
    assert quality == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7})
