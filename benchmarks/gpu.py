"""Checks that a GPU agrees with the CPU, and then measures it. The backbones have random weights of the real sizes.

make gpu-check

It needs no Ray, OpenVINO, data or network. Without a GPU it runs the same code on the CPU, with shallow backbones.
"""

import argparse
import dataclasses
import functools
import sys
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import Tensor

from benchmarks.pairs import print_ratio, take_turns
from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.artifacts.model_folder import StoredModel, load_model
from ray_caption.batch.devices import GPU_BATCH, DeviceConfig, choose_precision
from ray_caption.captioners.encoding.grid_encoder import grid_encoder, torch_encoder
from ray_caption.captioners.predictors import CaptionPredictor, FeaturePredictor
from ray_caption.config.settings import DecodingSettings, TrainSettings
from ray_caption.models.backbone import Features
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.decoders.interface import Topics
from ray_caption.models.devices import autocast, half_type
from ray_caption.training.loop.batches import make_batch
from ray_caption.training.loop.step import TrainStep
from tests.support import textbook

CPU = torch.device("cpu")
SHALLOW = {"siglip-fast": {"depth": 1}, "siglip": {"depth": 1}, "resnet50": {"layers": [1, 1, 1, 1]}}
Agreement = tuple[str, float, float]
"""What was compared, how near it is to the CPU's, and the least that passes."""


@dataclasses.dataclass(frozen=True)
class Bench:
    """The device, and how much work it gets."""

    device: torch.device
    batch: int
    checked: int
    """Images that the CPU must do too."""
    rounds: int

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def config(self, batch_size: int, compiled: bool = False) -> DeviceConfig:
        precision = choose_precision("auto", self.device.type, calibrated=False)
        return DeviceConfig(self.device.type, precision, torch.get_num_threads(), compiled, batch_size=batch_size)

    def rate(self, work: Callable[[], object], count: int) -> Callable[[], float]:
        def finish() -> None:
            work()
            getattr(torch, self.device.type).synchronize()

        finish()
        return lambda: count / timeit.timeit(finish, number=1)


def random_backbone(model: StoredModel, changes: dict[str, object]) -> BackboneFiles:
    spec = model.description.backbone
    spec = spec.model_copy(update={"sha256": "random", "arguments": spec.arguments | changes})
    torch.manual_seed(0)
    network = timm.create_model(spec.architecture, **spec.arguments)
    return BackboneFiles(spec, safetensors.torch.save(network.state_dict()))


def patterns(count: int, backbone: BackboneFiles) -> np.ndarray:
    """Blotches of colour. Plain noise would look the same to a backbone in every image."""
    coarse = np.random.default_rng(0).integers(256, size=(count, 3, 3, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(each).resize([backbone.spec.preprocessing.size] * 2) for each in coarse])


def least_cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.flatten(1).float(), second.flatten(1).float()).min())


def check_inference(model: StoredModel, backbone: BackboneFiles, bench: Bench) -> Iterator[Agreement]:
    pixels, config = patterns(bench.checked, backbone), bench.config(bench.checked // 2)  # Two batches are in flight.
    exact = torch_encoder(backbone, CPU, torch.float32)(pixels).grids().float()
    stored = FeaturePredictor(config, backbone, None)(pixels)
    cells, pooled = (
        torch.tensor(np.stack([np.frombuffer(row, np.float16) for row in stored[name].to_pylist()]))
        for name in ("grid", "pooled")
    )
    grids = Features(cells.view(*exact.shape[:2], -1), pooled).grids()
    yield "extraction, the least cosine", least_cosine(grids, exact), 0.99
    mean = exact.mean(dim=0)
    yield "extraction, the same without what all images share", least_cosine(grids - mean, exact - mean), 0.9

    plain = CaptioningModel.from_stored(model)
    expected = [best for best, *_ in plain.texts(plain.caption(exact, DecodingSettings()), DecodingSettings())]
    captions = CaptionPredictor(config, [backbone], [model], DecodingSettings())(pixels)["caption"].to_pylist()
    # Rounding may tip a near tie between two words.
    yield "captioning, the share of equal captions", np.mean(list(map(str.__eq__, captions, expected))), 0.75


def training_batch(model: StoredModel, images: int, device: torch.device) -> tuple[Tensor, Topics, list]:
    random = np.random.default_rng(0)
    lengths = 5 + random.negative_binomial(9, 0.53, (images, 5))  # Like COCO's
    captions = [[random.integers(4, 999, length).tolist() for length in own] for own in lengths]
    grids = torch.tensor(random.random((images, 49, model.description.channels), np.float32), device=device)
    words, networks = torch.tensor(random.integers(4, 999, (images, 5))), CaptioningModel.from_stored(model)
    return grids, networks.topics(words, networks.copier and networks.copier.subjects(grids.cpu())), captions


def check_training(model: StoredModel, bench: Bench) -> Iterator[Agreement]:
    def step(device: torch.device, dtype: torch.dtype) -> tuple[float, Tensor]:
        decoder = CaptioningModel.from_stored(model).decoder.to(device)  # It has dropout off.
        learn = TrainStep(decoder, torch.optim.Adam(decoder.parameters(), fused=True), TrainSettings(), dtype)
        learn.scaler = torch.amp.GradScaler(device.type, 128, enabled=dtype == torch.float16)  # No first overflow
        loss, _ = learn(make_batch(*training_batch(model, bench.checked, device))).tolist()
        return loss, torch.cat([weights.grad.flatten().cpu() for weights in decoder.parameters()])[None]

    exact_loss, exact = step(CPU, torch.float32)
    loss, gradient = step(bench.device, half_type(bench.device) if bench.on_gpu else torch.bfloat16)
    yield "training, the lower loss over the higher", min(loss, exact_loss) / max(loss, exact_loss), 0.99
    yield "training, the gradient's cosine", least_cosine(gradient, exact), 0.98


def time_inference(model: StoredModel, backbone: BackboneFiles, bench: Bench) -> None:
    pixels = patterns(4 * bench.batch, backbone)  # A block
    batches = np.split(pixels, 4)
    default, compiled = bench.config(bench.batch), bench.config(bench.batch, compiled=True)
    alone, eager = grid_encoder(backbone, compiled), torch_encoder(backbone, bench.device, torch.float32)
    plain = CaptioningModel.from_stored(model).to(bench.device).requires_grad_(False)

    def caption(config: DeviceConfig) -> Callable[[], object]:
        return functools.partial(CaptionPredictor(config, [backbone], [model], DecodingSettings()), pixels)

    contenders = {
        "compiled backbone alone": lambda: list(map(alone, batches)),
        "eager float32 loop": lambda: [
            plain.caption(eager(each).grids().float(), DecodingSettings()) for each in batches
        ],
        "caption": caption(default),
        "caption, compiled": caption(compiled),
        "extract": functools.partial(FeaturePredictor(default, backbone, None), pixels),
    }
    rates = {name: bench.rate(work, len(pixels)) for name, work in contenders.items()}
    figures = take_turns(rates, bench.rounds, "images/s")
    for ours in ("caption", "caption, compiled", "extract"):
        print_ratio(figures, ours, "compiled backbone alone")
    print_ratio(figures, "caption", "eager float32 loop")


def time_training(model: StoredModel, bench: Bench) -> None:
    settings = model.description.settings.model_copy(update={"input_attention": True})  # The textbook loop has it.
    decoder = CaptioningModel(model.description.model_copy(update={"settings": settings})).decoder.to(bench.device)
    dtype = half_type(bench.device)
    grids, topics, captions = training_batch(model, bench.batch, bench.device)
    optimizer = torch.optim.Adam(decoder.parameters(), fused=True)
    learn = TrainStep(decoder, optimizer, TrainSettings(), dtype)

    def textbook_step() -> None:
        optimizer.zero_grad()
        with autocast(bench.device, dtype):
            loss = textbook.summed_loss(decoder, grids, Topics(topics.words.to(bench.device)), captions, 0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1)
        optimizer.step()

    steps = {"train": lambda: learn(make_batch(grids, topics, captions)), "textbook loop": textbook_step}
    rates = {name: bench.rate(step, 5 * bench.batch) for name, step in steps.items()}
    print_ratio(take_turns(rates, 3 * bench.rounds, "captions/s"), *steps)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    has_gpu = torch.cuda.is_available()
    bench = Bench(torch.device("cuda"), GPU_BATCH, 16, 5) if has_gpu else Bench(CPU, 1, 4, 1)
    print(torch.cuda.get_device_name() if has_gpu else "There is no GPU, so this is a small rehearsal on the CPU.")
    models = {name: load_model(name) for name in SHALLOW}
    backbones = {name: random_backbone(model, {} if has_gpu else SHALLOW[name]) for name, model in models.items()}

    failed = False
    for name, model in models.items():
        for what, nearness, least in [*check_inference(model, backbones[name], bench), *check_training(model, bench)]:
            agrees = nearness >= least
            print(f"{name}, {what}: {nearness:.4f}, {'ok' if agrees else f'FAILED, as it is below {least}'}")
            failed |= not agrees
    if failed:
        sys.exit("The device does not agree with the CPU, so its rates mean nothing.")

    for name, model in models.items():
        print(f"\nInference with {name}")
        time_inference(model, backbones[name], bench)
    print("\nTraining")
    time_training(models["resnet50"], bench)


if __name__ == "__main__":
    main()
