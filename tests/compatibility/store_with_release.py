"""Stores one of each format through a release's public functions. It runs with that release's package.

python store_with_release.py RELEASE tiny|bundled FOLDER
"""

import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import ray_caption

steps_left = None


def on_step(step, steps):
    global steps_left
    if steps_left is not None and (steps_left := steps_left - 1) == 0:
        raise KeyboardInterrupt


def search(next_trial, run_trial, train, record):
    """One whole trial, and part of the second."""
    global steps_left
    for steps_left in (None, 5):  # noqa: B007
        trial = next_trial()
        run_trial(trial, train, lambda progress, number=trial.number: record(number, progress))


def train_for(steps, **settings):
    global steps_left
    steps_left = steps
    with suppress(KeyboardInterrupt):
        ray_caption.train("work", checkpoint_minutes=0, **settings)


def with_tiny_models():
    job = json.loads(Path("job.json").read_text())
    ray_caption.prepare("data", "work", min_count=1)
    ray_caption.extract("work", backbone="backbone")
    ray_caption.topics("work")
    for name, (steps, settings) in job["runs"].items():
        train_for(steps, name=name, model=job["model"], **job["train"] | settings)
    with suppress(KeyboardInterrupt):
        ray_caption.tune("work", model=job["model"], train=job["train"] | {"checkpoint_minutes": 0}, **job["tune"])
    ray_caption.caption("data/photos", "captions", model="work/runs/whole/model", limit=20)
    ray_caption.caption("data/photos", "free", model="work/runs/whole/model", no_repeats=False, no_echoes=False)
    ray_caption.caption("data/photos", "of-phases", model="work/runs/phases/model")
    ray_caption.caption("list.csv", "listed", model="work/runs/whole/model", limit=2)


def with_the_bundled_models():
    adapter.skip_compiling()
    ray_caption.caption("data/photos", "named", model="siglip", limit=2, precision="float32")
    ray_caption.caption("data/photos", "unnamed", limit=1, precision="float32")
    ray_caption.caption("data/photos", "faster", model="resnet50", limit=2, precision="float32")
    ray_caption.prepare("data", "work", min_count=1)
    ray_caption.extract("work", model="siglip")
    train_for(5, start_from="siglip", epochs=2, batch_size=2)


release, scenario, folder = sys.argv[1:]
adapter = importlib.import_module(f"release_{release}")
adapter.run_here(on_step, search)
os.chdir(folder)
{"tiny": with_tiny_models, "bundled": with_the_bundled_models}[scenario]()
