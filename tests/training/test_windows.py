import numpy as np
import pytest

from ray_caption.artifacts.training_run import EpochProgress
from ray_caption.training.data.stores import GridStore
from ray_caption.training.data.windows import plan_epoch, shuffled_windows


def store_of(index):
    return GridStore([], np.stack([index // 1024, index % 1024 // 32, index % 32], axis=1), index, (1, 1))


def epoch(images, batch_size, workers=1, seed=0):
    """Each worker's windows."""
    index = np.arange(images)
    store = store_of(index)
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


def used_in_calls(images, calls):
    """Each call is its workers, its batch size, and the steps after which it is stopped."""
    index, progress, used = np.arange(images), EpochProgress(), []
    for workers, batch_size, stop in calls:
        stretches = progress.stretches_with(workers, batch_size)
        plans = [plan_epoch(store_of(index), index, [0], stretches, rank) for rank in range(workers)]
        assert len({(plan.steps, plan.steps_done) for plan in plans}) == 1
        for plan in plans:
            batches = [batch for window in plan.windows for batch in window][:stop]
            used += np.concatenate(batches).tolist()
        stretches[-1].share = (plan.steps_done + len(batches)) / plan.steps
        progress = EpochProgress(share=stretches[-1].share, stretches=stretches)
    assert progress.share == 1
    return sorted(used)


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_that_is_resumed_with_other_workers_uses_each_image_once(seed):
    random = np.random.default_rng(seed)
    calls = [(random.choice([1, 2, 3]), random.choice([16, 50]), stop) for stop in (*random.integers(1, 20, 4), None)]
    assert used_in_calls(5000, calls) == list(range(5000))


def test_more_workers_than_images_left_share_them():
    used = used_in_calls(20, [(1, 2, 9), (4, 4, None)])
    assert (sorted(set(used)), len(used)) == (list(range(20)), 22)
