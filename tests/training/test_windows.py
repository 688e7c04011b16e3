import numpy as np
import pytest

from ray_caption.training.data.stores import GridStore
from ray_caption.training.data.windows import shuffled_windows


def epoch(images, batch_size, workers=1, seed=0):
    """Each worker's windows."""
    index = np.arange(images)
    store = GridStore([], np.stack([index // 1024, index % 1024 // 32, index % 32], axis=1), index, (1, 1))
    return [shuffled_windows(store, index, batch_size, [seed], rank, workers) for rank in range(workers)]


@pytest.mark.parametrize(("images", "batch_size", "workers"), [(1, 16, 1), (5, 4, 2), (17, 16, 16), (2001, 16, 3)])
def test_every_image_is_dealt_once_and_all_workers_take_equal_steps(images, batch_size, workers):
    shares = [[batch for window in windows for batch in window] for windows in epoch(images, batch_size, workers)]
    assert sorted(np.concatenate([batch for share in shares for batch in share])) == list(range(images))
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) for share in shares for batch in share)


def test_a_window_reads_few_row_groups_and_a_batch_mixes_them():
    (windows,) = epoch(6400, 16)
    assert max(len(set(np.concatenate(window) // 32)) for window in windows) <= 17
    assert np.mean([len(set(batch // 32)) for window in windows for batch in window]) > 8


def test_the_seed_decides_the_order():
    first, again, other = (epoch(200, 16, seed=seed)[0][0][0].tolist() for seed in (1, 1, 2))
    assert first == again != other
