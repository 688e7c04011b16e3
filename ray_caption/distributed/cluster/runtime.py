"""Connecting to Ray, and setting up our worker processes."""

import ctypes
import logging
import os
import signal
import tempfile
import threading
from contextlib import ExitStack
from typing import Any

import ray
import ray.data

from ray_caption.distributed.cluster.private_cluster import loopback_only, no_cloud_probe
from ray_caption.distributed.cluster.ray_logging import log_path, redirect_ray_logs
from ray_caption.distributed.cluster.scope import exit_on_sigterm, names_a_cluster, on_scope_exit
from ray_caption.errors import InputError
from ray_caption.progress import log

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def connect() -> None:
    """Use the Ray that this program started, else the cluster in RAY_ADDRESS, else a private one."""
    if ray.is_initialized():
        return
    verbose = log.isEnabledFor(logging.DEBUG)
    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if in_main_thread:  # Ray replaces the handler, and the program that called us must get its own back.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        options: dict[str, Any] = {
            "log_to_driver": verbose,
            "logging_level": logging.INFO if verbose else logging.ERROR,
        }
        if names_a_cluster():
            address = os.environ["RAY_ADDRESS"]
            if "://" in address:
                raise InputError(f"RAY_ADDRESS must be a cluster's HOST:PORT or auto, not {address}.")
            stack.callback(ray.shutdown)
            ray.init(address, **options)
        else:
            stack.enter_context(loopback_only())
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-caption-home-"))
            stack.callback(ray.shutdown)
            # Each private Ray counts every core as its own, so torch's idle threads would spin on another job's cores.
            idle = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive")}
            with no_cloud_probe(home) as real_home:
                ray.init("local", include_dashboard=False, runtime_env={"env_vars": real_home | idle}, **options)
        if in_main_thread:
            signal.signal(signal.SIGTERM, exit_on_sigterm)
        if not verbose:
            stack.enter_context(redirect_ray_logs(log_path()))
        on_scope_exit(stack.pop_all())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault its pages in again a step later."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        for option, megabytes in ((_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 64), (_M_TRIM_THRESHOLD, 1024)):
            mallopt(option, megabytes * 2**20)
