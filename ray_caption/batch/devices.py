"""What a model needs of a worker, and how it is to run there."""

import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ray_caption.errors import InputError

GPU_BATCH = 512
"""Images that a model of ours takes at once on a GPU. The search's kernels are too small to fill a card with fewer."""


@dataclass(frozen=True)
class ActorNeeds:
    """What one actor of a model takes."""

    uses_gpu: bool = True
    """Whether it takes a GPU, on a cluster that has any."""
    cores: int = 1
    """This and `memory` give the default number of actors on CPUs."""
    memory: float = 1.25 * 2**30
    cpu_batch: int | None = None
    """Images at once. Default: as many as fit a block."""
    cpu_batch_may_grow: bool = False
    """Whether a long job may take several times as many, so that the driver has fewer blocks to handle."""
    gpu_batch: int | None = None
    max_workers: int | None = None
    """Set for actors that only wait for a server. Each then takes one core at most."""
    images_at_once: int = 0
    """Set for such actors too: the images that the whole pool keeps waiting. Their predictor must be thread-safe."""
    runs_in_driver: bool = False
    """Whether it may run without Ray. No photo must be able to crash it, and each copy must keep to its own state."""


def is_transformer(architecture: str) -> bool:
    return "vit" in architecture


def network_needs(architectures: Iterable[str]) -> ActorNeeds:
    """Those of a model of ours on these backbones. A transformer is slow, so only small blocks keep progress moving."""
    cpu_batch = 16 if any(map(is_transformer, architectures)) else None
    return ActorNeeds(cpu_batch=cpu_batch, cpu_batch_may_grow=True, runs_in_driver=True)


@dataclass(frozen=True)
class DeviceConfig:
    """How one actor runs its model."""

    device: str
    precision: str
    threads: int = 1
    compile: bool = False
    workers: int = 1
    """The actors in its pool."""
    batch_size: int | None = None
    """The user's. Without it, a model may cut a block into batches."""
    after_crash: bool = False
    """Whether this actor's process has died before. A photo may have caused that, and will come again."""
    serves_singles: bool = False
    """Images often come one at a time, as in a service."""


def choose_precision(asked: str, device: str, calibrated: bool) -> str:
    if asked == "auto":
        has_int8 = calibrated and platform.machine().lower() in ("x86_64", "amd64")  # It is measured nowhere else.
        return "float16" if device == "cuda" else "int8" if has_int8 else "float32"
    if (asked, device) in (("int8", "cuda"), ("float16", "cpu")):
        fits, found = ("CPUs", "GPUs") if asked == "int8" else ("GPUs", "only CPUs")
        raise InputError(f"{asked} is for {fits}, and this cluster has {found}. Leave out `precision`.")
    return asked


def check_precision(asked: str, find_device: Callable[[], str]) -> None:
    """Refuse a precision that the cluster cannot run. Finding its device is slow, so that is done only if needed."""
    if asked in ("int8", "float16"):
        choose_precision(asked, find_device(), calibrated=True)
