"""Where a captioning job's time goes. Each part is timed alone, on one core, as an actor runs it.

python -m benchmarks.parts PHOTOS
"""

import argparse
import functools
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.pairs import take_turns
from ray_caption.artifacts.model_folder import bundled_models, load_model
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.trained import TrainedCaptioner
from ray_caption.config.settings import BatchSettings, DecodingSettings
from ray_caption.distributed.cluster.runtime import keep_freed_memory
from ray_caption.images.decoding import decode_image
from ray_caption.images.loading import as_batch

BLOCK = 64
"""About what an actor takes at once, unless its model asks for fewer."""


def milliseconds_each(part: Callable[[], object], images: int) -> float:
    return 1000 * timeit.timeit(part, number=1) / images


@torch.inference_mode()
def time_parts(name: str, photos: list[Path]) -> None:
    captioner = TrainedCaptioner.load([load_model(name)], DecodingSettings(), "auto", None)
    predictor = captioner.build(DeviceConfig("cpu", captioner.precision_on("cpu")))
    in_float32 = captioner.build(DeviceConfig("cpu", "float32"))
    options = captioner.inputs.decode_options(BatchSettings().max_pixels)
    jpegs = [photo.read_bytes() for photo in photos[: captioner.needs.cpu_batch or BLOCK]]

    def decode() -> list[bytes]:
        return [decode_image(jpeg, options) for jpeg in jpegs]

    pixels = as_batch(decode(), options)
    features = predictor.encode(pixels)
    parts = {
        "decoding and resizing": decode,
        "backbone": lambda: predictor.encode(pixels),
        "backbone in float32": lambda: in_float32.encode(pixels),
        "topics, search and confidence": lambda: predictor.compute(features, pixels, ()),
    }
    timers = {
        f"{name}, {label}": functools.partial(milliseconds_each, part, len(jpegs)) for label, part in parts.items()
    }
    take_turns(timers, 3, "ms an image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    photos = sorted(parser.parse_args().photos.glob("*.jpg"))
    keep_freed_memory()
    for name in bundled_models():
        time_parts(name, photos)


if __name__ == "__main__":
    main()
