"""The command line, with a model that notes which GPU Ray gave its actor, and never touches it."""

import os
import time
from pathlib import Path

import pyarrow as pa

from ray_caption.captioners.trained import TrainedCaptioner
from ray_caption.progress import log


class Probe:
    def __init__(self, device_config):
        self.text, folder = f"{device_config.device} {device_config.precision}", Path(os.environ["PROBES"])
        (folder / f"{os.getpid()}.probe").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        log.warning("This is only a probe")
        for _ in range(600):  # So that the first actor cannot do all the work.
            if len(list(folder.glob("*.probe"))) < 4:
                time.sleep(0.1)

    def __call__(self, pixels, uris):
        return {"caption": pa.repeat(self.text, len(pixels)), "confidence": pa.nulls(len(pixels), pa.float32())}


class ProbingCaptioner(TrainedCaptioner):
    def build(self, device):
        return Probe(device)


if __name__ == "__main__":
    from ray_caption.captioners import choice
    from ray_caption.cli import main
    from ray_caption.distributed.cluster import gpus

    choice.TrainedCaptioner = ProbingCaptioner
    gpus.gpu_problem = lambda: None
    main()
