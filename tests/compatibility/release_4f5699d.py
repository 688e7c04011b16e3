"""Makes release 4f5699d run its own workers in this process. Nothing of what they store is replaced."""

import pkgutil

import torch
from ray_caption.batch.loading import apply_model, load_blocks
from ray_caption.distributed.work import ImageWork
from ray_caption.inference import grids
from ray_caption.learning.loop import Reporter, train_model
from ray_caption.learning.topics import learn_topics
from ray_caption.learning.windows import read_here

from ray_caption.stages import topics, train, tune

CPU = torch.device("cpu")


def run_here(on_step, search):
    def execute(work, plan):
        model = pkgutil.resolve_name(work.model_class)(work.engine("cpu", 1), *work.model_arguments)
        options = work.preprocessing.decode_options(work.settings.max_pixels)
        for items in plan.pending_items(512):
            for block in load_blocks(items, options, work.settings, 64):
                yield apply_model(block, model, options.size)

    def train_here(task, *_):
        train_model(task, read_here, CPU, Reporter(print, on_step, lambda run: None))

    ImageWork.execute = execute
    topics.learn_topics_on_cluster = lambda task, on_progress: learn_topics(task, CPU, on_progress)
    train.train_on_cluster = train_here
    tune.search_on_cluster = lambda director, run, _: search(director.next_trial, run, train_here, director.hear)


def skip_compiling():
    """A real backbone starts sooner in plain torch."""
    grids.compile_backbone = lambda source, *_: grids.torch_encoder(source, CPU, torch.float32)
