"""Makes release 1eeed85 run its own workers in this process. Nothing of what they store is replaced."""

import torch

from ray_caption.captioners import grid_encoder
from ray_caption.distributed.executors import LocalExecutor
from ray_caption.stages import caption, extract, topics, train, tune

CPU = torch.device("cpu")


def run_here(on_step, search):
    class Here(LocalExecutor):
        def train(self, task, *_):
            super().train(task, on_step, lambda run: None)

    for stage in (caption, extract, topics, train, tune):
        stage.RayExecutor = Here
    tune.search_on_cluster = lambda study, run, _: search(study.next_trial, run, Here().train, study.record_result)


def skip_compiling():
    """A real backbone starts sooner in plain torch."""
    grid_encoder.compile_backbone = lambda source, *_: grid_encoder.torch_encoder(source, CPU, torch.float32)
