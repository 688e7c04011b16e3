"""Every private name of torch's that we use. tests/models/test_compat.py fails when an upgrade removes one."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Tree = TypeVar("Tree")
Result = TypeVar("Result")

_CAPS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_CAPS_WITHOUT_BFLOAT16 = (*_CAPS_WITHOUT_VNNI, "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE_VNNI")


def _instruction_cap() -> str:
    """The kernels of torch and OpenVINO obey this variable, but their reports of the processor do not."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and _instruction_cap() not in _CAPS_WITHOUT_BFLOAT16


def cpu_has_vnni() -> bool:
    """VNNI multiplies and sums 8-bit integers in one instruction."""
    return torch.cpu._is_vnni_supported() and _instruction_cap() not in _CAPS_WITHOUT_VNNI


def compile_for_any_batch(network: Callable[[Tensor], Result]) -> Callable[[Tensor], Result]:
    """Only the batch size is left open. With an open height and width too, compiling a convolution floods the log."""
    compiled = torch.compile(network)

    def forward(batch: Tensor) -> Result:
        torch._dynamo.maybe_mark_dynamic(batch, 0)
        return compiled(batch)

    return forward


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply a function to every tensor in some nested tuples."""
    return tree_map_only(Tensor, function, tree)


def tensors_in(tree: object) -> list[Tensor]:
    """Every tensor in some nested tuples, in a fixed order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
