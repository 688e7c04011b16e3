"""Every private name of Ray's that we use. tests/distributed/test_compat.py fails when an upgrade removes one."""

import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, worker

UPLOAD_LOGGERS = ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging")
"""They report each upload of a job's files."""
_STDERR_LOCK = threading.Lock()


def logs_folder() -> str | None:
    """That of the Ray session, if this process is connected to one."""
    node = ray._private.worker._global_node
    return node.get_logs_dir_path() if node else None


@contextmanager
def cluster_events_to(write: Callable[[str], None]) -> Iterator[None]:
    """Ray prints what it hears of dead workers and nodes, even with `log_to_driver` off."""
    worker: Any = ray._private.worker
    before = worker.print_to_stdstream
    worker.print_to_stdstream = lambda event, **_: write("\n".join(event["lines"]))
    try:
        yield
    finally:
        worker.print_to_stdstream = before


@contextmanager
def single_node_mode() -> Iterator[None]:
    """Keep Ray on loopback. It read the variable for this on import, which may have been before we could set it."""
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def replace_scaling_requests(dataset: Any, bundles: Callable[[], list[dict[str, float]]]) -> None:
    """Every few seconds the dataset asks the autoscaler for `bundles()`. Call this before the execution starts.

    Its own requests know no limit: a busy pool of four GPUs asks for a fifth.
    """
    create = dataset._create_executor

    def create_and_patch() -> Any:
        executor = create()
        execute = executor.execute

        def execute_and_patch(*arguments: Any, **options: Any) -> Any:
            stream = execute(*arguments, **options)
            scaler = executor._cluster_autoscaler
            send = scaler._send_resource_request
            scaler._send_resource_request = lambda own_request: send(bundles())
            return stream

        executor.execute = execute_and_patch
        return executor

    dataset._create_executor = create_and_patch


def hide_restart_warning(dataset: Any) -> None:
    """Call this before the execution starts.

    As Ray Data creates actors that may restart, Ray's C++ warns that their constructor arguments could go out of
    scope. Those are Ray Data's own, and it holds them for as long as the actors live.
    """
    create = dataset._create_executor

    def create_and_patch() -> Any:
        executor = create()
        executor.execute = _stderr_without(b"has constructor arguments in the object store")(executor.execute)
        return executor

    dataset._create_executor = create_and_patch


@contextmanager
def _stderr_without(unwanted: bytes) -> Iterator[None]:
    """Hold back all that is written to descriptor 2, and then pass on the other lines."""
    with _STDERR_LOCK, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.writelines(line for line in held if unwanted not in line)


def limit_queues(context: Any, most_bytes: int) -> None:
    """A step's tasks pause while so many bytes of its output wait, or a share of the object store if that is less.

    This replaces Ray Data's budgets, which it works out anew after every block, in much of the driver's time.
    """
    from ray.data._internal.execution import backpressure_policy

    class QueueLimit(backpressure_policy.BackpressurePolicy):
        def max_task_output_bytes_to_read(self, op: Any) -> int:
            most = min(most_bytes, self._resource_manager.get_global_limits().object_store_memory)
            return max(0, int(most) - self._topology[op].output_queue_bytes())

    context.op_resource_reservation_enabled = False
    policies = [backpressure_policy.ConcurrencyCapBackpressurePolicy, QueueLimit]  # The first holds a pool to its size.
    context.set_config(backpressure_policy.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)


def put_value(key: str, value: str) -> None:
    """Into the head's store of small values, which any process of the cluster can read."""
    _head().internal_kv_put(key.encode(), value.encode(errors="backslashreplace"), True, None)


def get_value(key: str) -> str | None:
    value = _head().internal_kv_get(key.encode(), None)
    return None if value is None else value.decode()


def delete_value(key: str) -> None:
    _head().internal_kv_del(key.encode(), False, None)


def _head() -> Any:
    """This process's own connection. That of `internal_kv` is dropped when the program ends any other cluster."""
    return worker.global_worker.gcs_client  # type: ignore[attr-defined]


def map_batches(dataset: Any, function: Any, **options: Any) -> Any:
    """`Dataset.map_batches` with options such as `max_restarts`, which Ray 2.64 is to drop."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(function, **options)


def stream_stopper(dataset: Any) -> Callable[[], None]:
    """Returns a function that ends the dataset's execution. Call this before the execution starts."""
    create, executors = dataset._create_executor, []

    def create_and_keep() -> Any:
        executors.append(create())
        return executors[-1]

    def stop() -> None:
        for executor in executors:
            executor.shutdown(force=True)

    dataset._create_executor = create_and_keep
    return stop


def rows_made(dataset: Any, step: type) -> int:
    """The rows that one step of a running dataset has put out so far."""
    operators = getattr(dataset._current_executor, "_topology", None) or ()
    return sum(each.metrics.rows_task_outputs_generated for each in operators if step.__name__ in each.name)


def found_no_room(error: BaseException | None) -> bool:
    """Whether Ray Train gave up waiting for its workers' resources."""
    return _is_train_error(error, "WorkerGroupStartupTimeoutError")


def died_while_starting(error: BaseException) -> bool:
    """Whether one of Ray Train's workers was lost before it ran."""
    return _is_train_error(error, "WorkerGroupStartupFailedError")


def _is_train_error(error: BaseException | None, name: str) -> bool:
    return type(error).__name__ == name  # By name, so that captioning need not import Ray Train.


def server_version(client: Any) -> str:
    """The version of Ray behind a JobSubmissionClient."""
    return client._server_ray_version or ""
