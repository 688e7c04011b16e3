"""Cards that Ray counts and torch cannot use. Ray asks only the NVIDIA driver."""

import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ray_caption.errors import InputError, RayCaptionError
from ray_caption.progress import log


def gpu_problem() -> str | None:
    """Why torch cannot use this machine's GPUs, as a sentence. None if it can."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch says the same at length.
        if not torch.cuda.is_available():
            cuda = torch.version.cuda
            needed = f"an NVIDIA driver for CUDA {cuda}" if cuda else "a CUDA build of torch"
            return f"torch {torch.__version__} cannot use its GPU. It needs {needed}."
        built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        for card in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(card)
            if built_for and 10 * major + minor < min(built_for):
                return (
                    f"torch {torch.__version__} cannot use its GPU, whose compute capability of {major}.{minor} is too "
                    "old for it. It needs a build of torch for an earlier CUDA."
                )
    return None


@functools.cache
def own_gpus_work() -> bool:
    """For a machine that has a card. If not, it says why, once."""
    problem = gpu_problem()
    if problem:
        log.warning("this machine works on its CPU, because %s", problem)
    return problem is None


@contextmanager
def explaining_gpu_faults(device: str) -> Iterator[None]:
    """In a worker: a failure on a GPU that torch cannot use stops the job with that cause."""
    try:
        yield
    except Exception as error:
        problem = gpu_problem() if device == "cuda" and not isinstance(error, RayCaptionError) else None
        if problem:
            raise InputError(f"On a worker, {problem} Mend that, or set RAY_CAPTION_GPUS=0.") from error
        raise
