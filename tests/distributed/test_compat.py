"""Each private name of Ray's still exists. The kill and cluster tests check what they do."""

import importlib
import inspect
import itertools
import math
import time
from pathlib import Path

import ray
import ray.data
from ray.job_submission import JobSubmissionClient
from ray.train.v2._internal import exceptions

from ray_caption.distributed.cluster import compat
from tests.support.running import wait_for


def test_the_names_that_need_no_cluster():
    assert compat.found_no_room(exceptions.WorkerGroupStartupTimeoutError(1))
    assert compat.died_while_starting(exceptions.WorkerGroupStartupFailedError("lost"))
    assert not compat.found_no_room(RuntimeError())
    for name in compat.UPLOAD_LOGGERS:
        assert "getLogger(__name__)" in inspect.getsource(importlib.import_module(name))
    assert any("self._server_ray_version" in inspect.getsource(kind) for kind in JobSubmissionClient.__mro__[:-1])


def test_the_names_that_need_one(ray_cluster):
    assert Path(compat.logs_folder(), "raylet.out").exists()
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    lines = []
    with compat.cluster_events_to(lines.append):
        ray._private.worker.print_to_stdstream({"lines": ["a node", "died"]})
    assert lines == ["a node\ndied"]


def test_a_streams_requests_to_the_autoscaler_can_be_replaced(ray_cluster):
    dataset = ray.data.range(1000, override_num_blocks=1000)
    compat.replace_scaling_requests(dataset, lambda: [{"CPU": 0.125}])
    stop = compat.stream_stopper(dataset)
    blocks = iter(dataset.iter_batches(batch_size=None, prefetch_batches=0))
    next(blocks)
    scaler = dataset._current_executor._cluster_autoscaler
    scaler._last_request_time = -math.inf  # The next request is due.
    wait_for(lambda: scaler._last_resource_request == [{"CPU": 0.125}], 60)
    stop()


def test_a_steps_rows_are_counted_while_the_next_step_holds_them(ray_cluster):
    class Halving:
        def __call__(self, rows):
            return {"id": rows["id"][::2]}

    halved = ray.data.range(40, override_num_blocks=4).map_batches(Halving, compute=ray.data.ActorPoolStrategy(size=1))
    dataset = halved.map_batches(lambda rows: {"id": rows["id"][:1]}, batch_size=20, num_cpus=0)
    assert compat.rows_made(dataset, Halving) == 0
    blocks = dataset.iter_batches(batch_size=None, prefetch_batches=0)
    assert [(len(block["id"]), compat.rows_made(dataset, Halving)) for block in blocks] == [(1, 20)]


def test_a_step_pauses_while_its_output_waits(ray_cluster, tmp_path):
    def make(_):
        for number in range(60):
            (tmp_path / str(number)).touch()
            yield {"bytes": [bytes(2**20)]}

    dataset = ray.data.from_items([0])
    dataset.context.target_max_block_size = 2**20
    compat.limit_queues(dataset.context, 4 * 2**20)
    blocks = dataset.map_batches(make).iter_batches(batch_size=None, prefetch_batches=0)
    ahead = []
    for number, _ in enumerate(blocks):
        time.sleep(1 if number == 0 else 0)  # Unchecked, the task would end meanwhile.
        ahead.append(len(list(tmp_path.iterdir())) - number)
    assert len(ahead) == 60 and max(ahead) < 20


def test_a_pool_of_tasks_keeps_its_size_under_that_limit(ray_cluster):
    def timed(_):
        began = time.time()
        time.sleep(0.3)
        return {"began": [began], "ended": [time.time()]}

    dataset = ray.data.from_items(list(range(8)), override_num_blocks=8)
    compat.limit_queues(dataset.context, 2**20)
    spans = dataset.map_batches(timed, num_cpus=0.5, compute=ray.data.TaskPoolStrategy(size=1)).take_all()
    spans.sort(key=lambda span: span["began"])
    assert len(spans) == 8 and all(one["ended"] <= then["began"] for one, then in itertools.pairwise(spans))


def test_a_stream_can_be_stopped(ray_cluster):
    dataset = ray.data.range(1000, override_num_blocks=1000)
    stop = compat.stream_stopper(dataset)
    blocks = iter(dataset.iter_batches(batch_size=None, prefetch_batches=0))
    next(blocks)
    stop()
    assert len(list(blocks)) < 999


def test_small_values_outlive_the_end_of_another_cluster(ray_cluster, monkeypatch):
    monkeypatch.setattr("ray.experimental.internal_kv.global_gcs_client", None)
    compat.put_value("a key", "é")
    assert compat.get_value("a key") == "é"
    compat.delete_value("a key")
    assert compat.get_value("a key") is None
