"""The command line with a stub in place of the networks. It needs no GPU, whatever Ray gives its actor.

Its caption and its grid tell which pixels they came from. Variables of the driver's environment steer it:

    STUB_HOLD     While this file exists, each block takes a second, or STUB_SECONDS.
    STUB_CHANNELS The width of a grid of 49 cells. Default: 1.
    STUB_DIES     The actor's process ends while it builds the model.
"""

import os
import time
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ray_caption.batch.predictor import PredictorSpec

CELLS = 49


@dataclass(frozen=True)
class Stub(PredictorSpec):
    """Takes the place of a PredictorSpec."""

    real: PredictorSpec
    writes_grids: bool
    hold: str
    channels: int
    dies: bool
    seconds: float

    @property
    def inputs(self):
        return self.real.inputs

    def precision_on(self, device):
        return self.real.precision_on(device)

    def build(self, device):
        if self.dies:
            os._exit(1)
        return self.predict

    def predict(self, pixels, uris):
        time.sleep(self.seconds if os.path.exists(self.hold) else 0)
        checksums = [zlib.crc32(image.tobytes()) for image in pixels]
        if not self.writes_grids:
            return {"caption": pa.array(map(str, checksums)), "confidence": pa.nulls(len(pixels), pa.float32())}
        return {
            "grid": pa.array([grid_of(checksum, self.channels) for checksum in checksums], pa.binary()),
            "shape": pa.repeat(pa.scalar([CELLS, self.channels], pa.list_(pa.int32())), len(pixels)),
        }


def grid_of(checksum, channels=1):
    return np.uint32(checksum).tobytes().ljust(2 * CELLS * channels, b"\0")


def use_stub():
    from ray_caption.distributed.cluster import gpus
    from ray_caption.distributed.executors import RayExecutor

    gpus.gpu_problem = lambda: None
    process_images = RayExecutor.process_images

    def with_stub(executor, work, plan):
        hold, channels = os.environ.get("STUB_HOLD", ""), int(os.environ.get("STUB_CHANNELS", 1))
        options = hold, channels, "STUB_DIES" in os.environ, float(os.environ.get("STUB_SECONDS", 1))
        return process_images(executor, replace(work, model=Stub(work.model, bool(work.staging), *options)), plan)

    RayExecutor.process_images = with_stub


if __name__ == "__main__":
    from ray_caption.cli import main

    use_stub()
    main()
