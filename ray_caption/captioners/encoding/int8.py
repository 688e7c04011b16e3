"""Running a backbone's convolutions and linear layers in 8 bits."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from ray_caption.captioners.encoding.int8_scales import InputScale, convolution_scale, linear_scale

FULL_WEIGHT, SAFE_WEIGHT = 127, 95
"""Without VNNI, x86 adds pairs of products in 16 bits. At 95 they seldom overflow, which costs less than 7 bits do."""
_MIN_CHANNELS = 16  # A layer on the pixels gains little, and loses much.
_FLOAT_LINEAR_LAYERS = re.compile(r"network\.(blocks\.0\.(?!attn\.qkv)|attn_pool\.(?!kv))")
"""A transformer magnifies its first block's errors. The pooling's layers see one token, so they cost little."""


def _layers(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in network.named_modules():
        is_linear = type(layer) is nn.Linear and not _FLOAT_LINEAR_LAYERS.match(name)
        is_convolution = type(layer) is nn.Conv2d and layer.groups == 1
        if (is_linear or is_convolution) and layer.weight.shape[1] >= _MIN_CHANNELS:
            yield name, layer


def _along_channels(values: Tensor, layer: nn.Module) -> Tensor:
    """One value an input channel, shaped to multiply the layer's input or its weights."""
    return values.view(1, -1, 1, 1) if isinstance(layer, nn.Conv2d) else values


@torch.inference_mode()
def calibrate(backbone: nn.Module, pixels: Tensor) -> bytes:
    """For each layer, the least, mean and greatest value of each input channel over these images."""
    watched, seen = copy.deepcopy(backbone), dict[str, list[Tensor]]()
    for name, layer in _layers(watched):

        def note(layer: nn.Module, inputs: tuple[Tensor], name: str = name) -> None:
            values = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
            ranges = [reduce(values.flatten(0, -2), 0) for reduce in (torch.amin, torch.mean, torch.amax)]
            seen.setdefault(name, []).append(torch.stack(ranges))

        layer.register_forward_pre_hook(note)
    for chunk in pixels.split(4):
        watched(chunk)
    ranges = {name: torch.stack(chunks, dim=1) for name, chunks in seen.items()}
    return safetensors.torch.save(
        {name: torch.stack([low.amin(0), mean.mean(0), high.amax(0)]) for name, (low, mean, high) in ranges.items()}
    )


@torch.no_grad()
def quantise(backbone: nn.Module, calibration: bytes, largest_weight: int) -> nn.Module:
    """A copy that rounds as int8 does. OpenVINO turns the marked layers into integer ones."""
    stored = safetensors.torch.load(calibration)
    ranges = {name: stored[name] for name, _ in _layers(backbone) if name in stored}
    # Rounding replaces a layer's weights and never writes to them, so the copy can share them.
    shared = {id(weight): weight for weight in backbone.parameters()}
    traced = fx.symbolic_trace(copy.deepcopy(backbone, shared))
    graph = traced.graph
    for node in list(graph.nodes):
        readers = [user for user in node.users if user.op == "call_module" and user.target in ranges]
        if not readers:
            continue
        layers = [traced.get_submodule(reader.target) for reader in readers]
        scale = _input_scale(ranges[readers[0].target], layers, largest_weight)
        step, shift = (_along_channels(values, layers[0]) for values in (scale.step, scale.shift))
        others = [user for user in node.users if user not in readers]
        with graph.inserting_before(node.next):
            scaled = _affine(traced, node, 1 / step, -shift / step)
            rounded = graph.call_function(torch.fake_quantize_per_tensor_affine, (scaled, 1.0, 0, *scale.codes))
            # A shortcut reads the rounded values too, so that no float copy has to be written.
            restored = _affine(traced, rounded, step, shift)
        for user in others:
            user.replace_input_with(node, restored)
        for reader, layer in zip(readers, layers, strict=True):
            reader.replace_input_with(node, rounded)
            _round_weights(layer, scale, largest_weight)
    graph.eliminate_dead_code()
    traced.recompile()
    return traced.eval()


def linear_layers_as_convolutions(quantised: nn.Module) -> None:
    """Rewrite a quantised transformer in place. It computes the same, about twice as fast on a CPU without VNNI.

    There, OpenVINO has a fast int8 kernel for 1 x 1 convolutions, and none for linear layers.
    """
    for name, layer in list(quantised.named_modules()):
        if isinstance(layer, nn.Linear) and parametrize.is_parametrized(layer):
            quantised.set_submodule(name, _PointwiseConvolution(layer))


class _PointwiseConvolution(nn.Module):
    weight: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.register_buffer("weight", layer.parametrizations.weight.original.detach()[:, :, None, None])
        self.rounding, self.bias = layer.parametrizations.weight[0], layer.bias

    def forward(self, tokens: Tensor) -> Tensor:
        # These are views of channels-last memory, so nothing is copied.
        maps = tokens.reshape(tokens.shape[0], -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
        maps = F.conv2d(maps, self.rounding(self.weight), self.bias)
        return maps.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


def _input_scale(ranges: Tensor, readers: list[Any], largest_weight: int) -> InputScale:
    if isinstance(readers[0], nn.Conv2d):
        return convolution_scale(ranges)
    return linear_scale(ranges, [layer.weight for layer in readers], largest_weight)


def _affine(traced: fx.GraphModule, node: fx.Node, factors: Tensor, offsets: Tensor) -> fx.Node:
    def constant(name: str, values: Tensor) -> fx.Node:
        traced.register_buffer(f"{name}_of_{node.name}", values)
        return traced.graph.get_attr(f"{name}_of_{node.name}")

    product = traced.graph.call_function(torch.mul, (node, constant("factors", factors)))
    return traced.graph.call_function(torch.add, (product, constant("offsets", offsets))) if offsets.any() else product


def _round_weights(layer: nn.Module, scale: InputScale, largest: int) -> None:
    assert isinstance(layer, nn.Conv2d | nn.Linear)

    def output(weight: Tensor, inputs: Tensor) -> Tensor:
        return (weight * _along_channels(inputs, layer)).flatten(1).sum(dim=1)

    weight = (layer.weight * _along_channels(scale.step, layer)).contiguous()
    rounding = _Rounding(weight.abs().flatten(1).amax(dim=1).clamp_min(1e-12) / largest)
    # The bias puts back the input's shift, and cancels the mean error of the rounded weights.
    bias = output(layer.weight, scale.shift) + output(weight - rounding(weight), scale.mean_code)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = nn.Parameter(bias if layer.bias is None else layer.bias + bias, requires_grad=False)
    parametrize.register_parametrization(layer, "weight", rounding)


class _Rounding(nn.Module):
    steps: Tensor
    zeros: Tensor

    def __init__(self, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("steps", steps)
        self.register_buffer("zeros", torch.zeros_like(steps, dtype=torch.int32))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.fake_quantize_per_channel_affine(weight, self.steps, self.zeros, 0, -128, 127)
