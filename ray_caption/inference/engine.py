"""How an actor runs its model. Free of torch, because the driver decides."""

import platform
from dataclasses import dataclass

from ray_caption.errors import InputError


@dataclass(frozen=True)
class Engine:
    device: str
    precision: str
    threads: int = 1
    compile: bool = False


def choose_precision(asked: str, device: str, calibrated: bool) -> str:
    if asked == "auto":
        has_int8 = calibrated and platform.machine().lower() in ("x86_64", "amd64")  # It is measured nowhere else.
        return "float16" if device == "cuda" else "int8" if has_int8 else "float32"
    if (asked, device) in (("int8", "cuda"), ("float16", "cpu")):
        fits, found = ("CPUs", "GPUs") if asked == "int8" else ("GPUs", "only CPUs")
        raise InputError(f"{asked} is for {fits}, and this cluster has {found}. Leave out --precision.")
    return asked
