import pytest

from ray_caption import RayCaptionError
from ray_caption.config.settings import ClusterSettings, TuneSettings
from ray_caption.distributed.cluster.elastic import LoaderDemand
from ray_caption.distributed.cluster.scope import current_limits, limited_to
from ray_caption.distributed.cluster.sizing import (
    Node,
    capacity,
    grown_to,
    shrink,
    size_inference,
    size_search,
    size_training,
    within,
)

GB = 2**30
CLUSTERS = {
    "one core": [Node(1, 0, 8 * GB)],
    "laptop": [Node(2, 0, 8 * GB)],
    "uneven": [Node(0, 0, GB), Node(3, 0, 8 * GB), Node(16, 0, 64 * GB)],
    "one core, two GPUs": [Node(1, 2, 64 * GB)],
    "mixed": [Node(8, 4, 64 * GB), Node(32, 0, 64 * GB)],
}


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("workers", [None, 1, 2, 3, 7, 64])
def test_all_workers_fit_with_room_for_a_feeder(cluster, workers):
    nodes = CLUSTERS[cluster]
    pool = size_inference(nodes, 10**6, workers)
    one_per_device = {"one core": 1, "laptop": 2, "uneven": 19, "one core, two GPUs": 2, "mixed": 4}
    assert pool.workers == (workers or one_per_device[cluster])
    room = [int(node.gpus / pool.gpus_each if pool.gpus_each else node.cpus / pool.cpus_each) for node in nodes]
    assert sum(room) >= pool.workers
    left = [node.cpus - min(fit, pool.workers) * pool.cpus_each for node, fit in zip(nodes, room, strict=True)]
    assert max(left) >= pool.feeder_cpus > 0


def test_defaults():
    assert size_inference(CLUSTERS["mixed"], 10**6, None).describe("float16") == "GPU, float16, 4 workers"
    assert size_inference(CLUSTERS["laptop"], 10**6, None).describe("int8") == "CPU, int8, 2 workers"
    assert size_inference([Node(64, 0, 5 * GB)], 10**6, None).workers == 4
    few = size_inference(CLUSTERS["laptop"], 10, None)
    assert (few.workers, few.threads) == (1, 2)


@pytest.mark.parametrize(
    ("nodes", "workers", "message"),
    [
        (CLUSTERS["mixed"], 5, "cluster has 4"),
        (CLUSTERS["laptop"], 17, "fewer workers"),
        ([Node(0, 0, GB)], 1, "no CPUs"),
    ],
)
def test_what_cannot_fit_is_said(nodes, workers, message):
    with pytest.raises(RayCaptionError, match=message):
        size_training(nodes, 16, workers)


@pytest.mark.parametrize(
    ("cores", "batch_size", "workers", "threads"),
    [([2], 16, 1, 2), ([2], 256, 1, 2), ([0, 4, 4], 16, 2, 4), ([32], 256, 4, 8), ([4, 4, 4], 8, 1, 4)],
)
def test_a_nodes_cores_train_as_threads_of_few_workers(cores, batch_size, workers, threads):
    pool = size_training([Node(each, 0, 64 * GB) for each in cores], batch_size, None)
    assert (pool.workers, pool.threads) == (workers, threads)


def test_trials_share_gpus_or_take_several():
    quarters = size_search(CLUSTERS["mixed"], TuneSettings(gpu_share=0.25), 100)
    assert (quarters.workers, quarters.resources_each) == (16, {"GPU": 0.25})
    assert size_search(CLUSTERS["mixed"], TuneSettings(workers=3), 100).workers == 3
    assert size_search(CLUSTERS["uneven"], TuneSettings(), 3).threads == 5


def test_a_pool_shrinks_to_the_living_nodes():
    pool = size_inference(CLUSTERS["mixed"], 10**6, 8)
    assert shrink(pool, CLUSTERS["mixed"]) == pool
    assert (smaller := shrink(pool, [Node(4, 1, GB)])).workers == 2 and smaller.feeders == 4
    assert shrink(pool, CLUSTERS["laptop"]) is None, "a GPU job waits for a GPU"
    assert shrink(size_inference(CLUSTERS["uneven"], 10, None), CLUSTERS["one core"]).threads == 1


@pytest.mark.parametrize("cluster", [*CLUSTERS.values(), [Node(0, 0, GB)]])
@pytest.mark.parametrize(("gpus", "cpus"), [(0, 3), (1, 1), (3, 40), (8, 4)])
def test_a_job_is_sized_for_its_limits_whatever_is_there(cluster, gpus, cpus):
    limits = ClusterSettings(gpus=gpus, cpus=cpus)
    assert capacity(grown_to(cluster, limits)) == (gpus, cpus)
    assert capacity(within(cluster, limits)) == (min(gpus, capacity(cluster).gpus), min(cpus, capacity(cluster).cpus))
    assert capacity(grown_to(cluster, ClusterSettings())) == capacity(cluster)


def test_workers_get_a_gpu_each_if_more_can_come_and_small_work_takes_one():
    nodes = grown_to([Node(8, 1, 64 * GB)], ClusterSettings(gpus=20))
    assert size_training(nodes, 256, 4).gpus_each == size_inference(nodes, 10**6, 8).gpus_each == 1
    assert size_inference(nodes, 160, None).workers == size_training(nodes, 16, None).workers == 1
    assert size_training(nodes, 256, None).workers == 4


def test_the_job_file_overrides_the_environment_one_limit_at_a_time(monkeypatch):
    monkeypatch.setenv("RAY_CAPTION_GPUS", "8")
    monkeypatch.setenv("RAY_CAPTION_CPUS", "100")
    with limited_to(ClusterSettings(gpus=0)):
        assert current_limits() == ClusterSettings(gpus=0, cpus=100)
    assert current_limits().gpus == 8
    monkeypatch.setenv("RAY_CAPTION_GPUS", "all")
    with pytest.raises(RayCaptionError, match="RAY_CAPTION_GPUS"):
        current_limits()


@pytest.mark.parametrize(
    ("busy_share", "max_cpus", "wanted"), [(0.9, 99, 0), (0.5, 99, 16), (0.5, 12, 12), (0.5, None, 0)]
)
def test_gpus_that_wait_for_pixels_ask_for_more_cpus(busy_share, max_cpus, wanted):
    pool, seconds = size_inference([Node(8, 2, 64 * GB)], 10**6, None), iter(range(1000, 2000))
    demand = LoaderDemand(pool, max_cpus, clock=lambda: next(seconds))
    for _ in range(30):
        demand.add(busy_share * pool.workers)
    assert demand.cpus() == wanted
