"""Stores one of each format, using release 4f5699d. It runs with that release's package, so it has its module names.

python made_by_4f5699d.py tiny|bundled FOLDER

The release's own workers run in this process. Only where they run is replaced, and nothing of what they store.
"""

import json
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path

import torch
from ray_caption.batch.loading import apply_model, load_blocks
from ray_caption.distributed.work import ImageWork
from ray_caption.inference import grids
from ray_caption.learning.loop import Reporter, train_model
from ray_caption.learning.topics import learn_topics
from ray_caption.learning.windows import read_here

import ray_caption
from ray_caption.stages import topics, train, tune

CPU = torch.device("cpu")
stop_at_step = None


def execute(work, plan):
    model = pkgutil.resolve_name(work.model_class)(work.engine("cpu", 1), *work.model_arguments)
    options = work.preprocessing.decode_options(work.settings.max_pixels)
    for items in plan.pending_items(512):
        for block in load_blocks(items, options, work.settings, 64):
            yield apply_model(block, model, options.size)


def train_here(task, *_):
    def on_step(step, steps):
        if step == stop_at_step:
            raise KeyboardInterrupt

    train_model(task, read_here, CPU, Reporter(print, on_step, lambda run: None))


def search_here(director, run_trial, scratch):
    """One whole trial, and part of the second."""
    global stop_at_step
    for stop_at_step in (None, 5):  # noqa: B007
        trial = director.next_trial()
        run_trial(trial, train_here, lambda progress, number=trial.number: director.hear(number, progress))


def train_until(step, **settings):
    global stop_at_step
    stop_at_step = step
    with suppress(KeyboardInterrupt):
        return ray_caption.train("work", checkpoint_minutes=0, **settings)


def with_tiny_models():
    job = json.loads(Path("job.json").read_text())
    results = {"prepare": ray_caption.prepare("data", "work", min_count=1)}
    results["extract"] = ray_caption.extract("work", backbone="backbone")
    results["topics"] = ray_caption.topics("work")
    results["train"] = train_until(None, name="whole", model=job["model"], **job["train"])
    train_until(5, name="half", model=job["model"], **job["train"])
    train_until(None, name="phases", model=job["model"], self_critical_epochs=1, **job["train"])
    with suppress(KeyboardInterrupt):
        ray_caption.tune("work", model=job["model"], train=job["train"] | {"checkpoint_minutes": 0}, **job["tune"])
    results["caption"] = ray_caption.caption("data/photos", "captions", model="work/runs/whole/model", limit=20)
    ray_caption.caption("data/photos", "free", model="work/runs/whole/model", no_repeats=False, no_echoes=False)
    ray_caption.caption("list.csv", "listed", model="work/runs/whole/model", limit=2)


def with_the_bundled_models():
    grids.compile_backbone = lambda source, *_: grids.torch_encoder(source, CPU, torch.float32)  # It starts sooner.
    ray_caption.caption("data/photos", "named", model="siglip", limit=2, precision="float32")
    ray_caption.caption("data/photos", "unnamed", limit=1, precision="float32")
    ray_caption.caption("data/photos", "faster", model="resnet50", limit=2, precision="float32")
    ray_caption.prepare("data", "work", min_count=1)
    ray_caption.extract("work", model="siglip")
    train_until(2, start_from="siglip", epochs=1, batch_size=2)


ImageWork.execute = execute
topics.learn_topics_on_cluster = lambda task, on_progress: learn_topics(task, CPU, on_progress)
train.train_on_cluster = train_here
tune.search_on_cluster = search_here
os.chdir(sys.argv[2])
{"tiny": with_tiny_models, "bundled": with_the_bundled_models}[sys.argv[1]]()
