"""What `benchmarks.captioning` sets beside `caption`. Each returns its steady images a second."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.pairs import Clock
from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.config.settings import DecodingSettings

MODEL = os.environ.get("BENCHMARK_MODEL", "resnet50")
SIZE = (load_model(MODEL).description.backbone.preprocessing.size,) * 2
CORES = os.cpu_count()


class EagerCaptioner:
    """The product's weights and batched search, in eager float32, channels-last, with the product's heap settings."""

    def __init__(self, threads: int) -> None:
        import torch

        from ray_caption.captioners.encoding.grid_encoder import torch_encoder
        from ray_caption.distributed.cluster.runtime import keep_freed_memory
        from ray_caption.models.captioning_model import CaptioningModel

        torch.set_num_threads(threads)
        keep_freed_memory()
        stored = load_model(MODEL)
        self.encode = torch_encoder(
            fetch_pinned_backbone(stored.description.backbone), torch.device("cpu"), torch.float32
        )
        self.model = CaptioningModel.from_stored(stored).requires_grad_(False)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        decoded = self.model.caption(self.encode(batch["image"]).grids().float(), DecodingSettings())
        return {"caption": [best for best, *_ in self.model.texts(decoded, DecodingSettings())]}


def ray_recipe(folder: str, batch_size: int, is_timed: bool = True) -> float:
    import ray.data

    from ray_caption.distributed.cluster.ray_logging import quiet_context
    from ray_caption.distributed.cluster.runtime import connect
    from ray_caption.distributed.cluster.scope import ray_scope

    clock = Clock()
    with ray_scope():
        connect()
        blocks = len(os.listdir(folder)) // batch_size
        images = ray.data.read_images(folder, size=SIZE, mode="RGB", override_num_blocks=blocks)
        quiet_context(images)
        # An actor a core, each reserving half of it: with whole cores the reads could never start.
        pool = {"compute": ray.data.ActorPoolStrategy(size=CORES), "num_cpus": 0.5}
        captions = images.map_batches(EagerCaptioner, fn_constructor_args=(1,), batch_size=batch_size, **pool)
        for batch in captions.iter_batches(batch_size=None, prefetch_batches=0):
            clock.add(len(batch["caption"]))
    return _rate(clock, folder, is_timed)


def daft_recipe(folder: str, batch_size: int, is_timed: bool = True) -> float:
    """Daft's own engine reads, decodes and resizes. It runs a copy of the model for each core."""
    os.environ["DO_NOT_TRACK"] = "1"  # Daft reports each import to its makers.
    import daft

    @daft.cls(max_concurrency=CORES, use_process=True)
    class InDaft:
        def __init__(self) -> None:
            self.captioner = EagerCaptioner(1)

        @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=batch_size)
        def caption(self, images: daft.Series) -> list[str]:
            return self.captioner({"image": np.stack(images.to_pylist())})["caption"]

    clock, photos = Clock(), daft.from_glob_path(f"{folder}/*")
    pixels = daft.col("path").download().decode_image(mode="RGB").resize(*SIZE)
    for batch in photos.select(InDaft().caption(pixels).alias("caption")).to_arrow_iter():
        clock.add(len(batch))
    return _rate(clock, folder, is_timed)


def _rate(clock: Clock, folder: str, is_timed: bool) -> float:
    """A short job has no steady state, and is timed from outside."""
    assert clock.marks[-1][1] == len(os.listdir(folder))
    return clock.rate() if is_timed else 0


class Photos:
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(Image.open(self.paths[index]).convert("RGB").resize(SIZE, Image.Resampling.BICUBIC))


def data_loader(folder: str, batch_size: int, loaders: int) -> float:
    from torch.utils.data import DataLoader

    clock, captioner = Clock(), EagerCaptioner(CORES)
    for pixels in DataLoader(Photos(folder), batch_size, num_workers=loaders):
        clock.add(len(captioner({"image": pixels.numpy()})["caption"]))
    return clock.rate()


def feature_loop(folder: str, batch_size: int) -> None:
    from torch.utils.data import DataLoader

    encode = EagerCaptioner(CORES).encode
    for pixels in DataLoader(Photos(folder), batch_size):
        encode(pixels.numpy())


def backbone_alone(folder: str, seconds: float) -> float:
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        return sum(pool.map(_backbone_on_one_core, [folder] * CORES, [seconds] * CORES))


def _backbone_on_one_core(folder: str, seconds: float) -> float:
    import torch

    from ray_caption.batch.devices import DeviceConfig
    from ray_caption.captioners.encoding.grid_encoder import grid_encoder
    from ray_caption.distributed.cluster.runtime import keep_freed_memory

    torch.set_num_threads(1)
    keep_freed_memory()
    clock, stored, photos = Clock(), load_model(MODEL), Photos(folder)
    encode = grid_encoder(
        fetch_pinned_backbone(stored.description.backbone), DeviceConfig("cpu", "int8"), stored.calibration
    )
    pixels, started = np.stack([photos[index] for index in range(16)]), time.monotonic()
    while time.monotonic() - started < seconds:
        clock.add(len(encode(pixels)))
    return clock.rate()
