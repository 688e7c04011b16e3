"""Each private name of torch's still exists, and still does what we use it for."""

import platform
import re
from pathlib import Path

import pytest
import torch

import ray_caption
from ray_caption.models import compat
from ray_caption.models.search.beam_search import Hypotheses


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="this processor is no x86")
def test_the_processors_features_are_those_that_the_kernel_reports():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert compat.cpu_has_bfloat16() == ("avx512_bf16" in flags)
    assert compat.cpu_has_vnni() == ("avx512_vnni" in flags)


def test_mapping_tensors_keeps_named_tuples_and_none():
    found, nothing = compat.map_tensors(lambda values: values[:1], (Hypotheses(torch.ones(3), torch.ones(3)), None))
    assert found.tokens.tolist() == [1] and nothing is None


def test_no_other_module_uses_a_private_name_of_torch_or_ray():
    private = re.compile(r"\b(torch|ray)(\.\w+)*\._[a-z]")
    sources = Path(ray_caption.__file__).parent.rglob("*.py")
    assert {path.name for path in sources if private.search(path.read_text())} == {"compat.py"}


@pytest.mark.parametrize(
    ("cap", "expected"), [("avx2", (False, False)), ("AVX512_CORE_VNNI", (True, False)), ("ALL", (True, True))]
)
def test_instructions_that_the_kernels_may_not_use_do_not_count(cap, expected, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_vnni_supported", lambda: True)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert (compat.cpu_has_vnni(), compat.cpu_has_bfloat16()) == expected


def test_a_network_is_compiled_once_for_all_batch_sizes(monkeypatch):
    graphs, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda network: real(network, backend=lambda g, _: graphs.append(g) or g))
    network = torch.nn.Linear(3, 2)
    forward = compat.compile_for_any_batch(network)
    assert all(forward(rows).allclose(network(rows)) for rows in map(torch.rand, [(2, 3), (5, 3), (9, 3)]))
    assert len(graphs) == 1
