"""What data-parallel workers do together. Without a process group, this process is the only worker."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wrap_in_ddp(module: nn.Module) -> nn.Module:
    """A wrapper whose backward pass averages the gradients over all workers."""
    return DistributedDataParallel(module, gradient_as_bucket_view=True) if world_size() > 1 else module


def all_reduce_sum(values: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def all_gather(value: Value) -> list[Value]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def common_float_type(own: torch.dtype) -> torch.dtype:
    """One that all workers have. Only float16 scales its loss, so a mix would average gradients of different scales."""
    everyones = all_gather(own)
    return next(dtype for dtype in (torch.float32, torch.float16, torch.bfloat16) if dtype in everyones)


def broadcast(value: Value) -> Value:
    """Rank 0's value, on every rank."""
    return all_gather(value)[0]
