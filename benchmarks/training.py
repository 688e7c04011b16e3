"""The training step beside the textbook loop, and two workers beside one, on a work folder that has its topics.

python -m benchmarks.training WORKDIR
"""

import argparse
import functools
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

import ray_caption
from benchmarks.pairs import Clock, in_fresh_process, print_ratio, take_turns
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.distributed.cluster.runtime import keep_freed_memory
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.devices import autocast, half_type, type_name
from ray_caption.storage import files
from ray_caption.text.tokens import tokenize
from ray_caption.training.loop.batches import encode_caption, make_batch, summed_loss
from ray_caption.training.loop.objectives import stored_inputs
from ray_caption.training.loop.step import TrainStep
from ray_caption.training.runs.task_builder import make_task
from tests.support import textbook

CAPTIONS_AN_IMAGE = 5
MODEL = {"input_attention": True, "shared_scorer": True, "visual_attention_size": 49, "topics": 5}
SETTINGS, CPU = TrainSettings(), torch.device("cpu")


def step_rate(workdir: str, loop: str, precision: str, steps: int) -> float:
    """Captions a second, on all cores, with the grids in memory."""
    keep_freed_memory()
    task, _ = make_task(WorkDir.open(workdir), ModelSettings(**MODEL), SETTINGS)
    model, dtype, batches = CaptioningModel(task.description, task.name_list), getattr(torch, precision), []
    for images in np.random.default_rng(0).choice(task.training, (steps, SETTINGS.batch_size), replace=False):
        texts = [
            [encode_caption(tokenize(t), model.vocabulary, SETTINGS.max_words) for t in task.captions[i]]
            for i in images
        ]
        topics = model.topics(*stored_inputs(task, images, model))
        batches.append((torch.tensor(task.store.select(images).read()).float(), topics, texts))

    decoder, smoothing = model.decoder.eval(), SETTINGS.label_smoothing
    ours, theirs = (
        summed_loss(decoder, make_batch(*batches[0]), smoothing),
        textbook.summed_loss(decoder, *batches[0], smoothing),
    )
    assert math.isclose(ours.item(), theirs.item(), rel_tol=1e-5), "the two loops must have the same loss"

    clock, optimizer = Clock(), torch.optim.Adam(decoder.train().parameters(), fused=True)
    learn = TrainStep(decoder, optimizer, SETTINGS, dtype) if loop == "ours" else None
    for batch in batches:
        if learn:
            learn(make_batch(*batch))
        else:
            optimizer.zero_grad()
            with autocast(CPU, dtype):
                loss = textbook.summed_loss(decoder, *batch, smoothing)
            (loss / sum(len(text) - 1 for texts in batch[2] for text in texts)).backward()
            torch.nn.utils.clip_grad_norm_(decoder.parameters(), SETTINGS.clip_norm)
            optimizer.step()
        clock.add(sum(map(len, batch[2])))
    return clock.rate()


def apart_rate(workdir: str, processes: int) -> float:
    """Images a second of single-threaded processes that share nothing: the most that workers could reach."""
    os.environ["OMP_NUM_THREADS"] = "1"
    arguments = (f"{__spec__.name}:step_rate", workdir, "ours", type_name(half_type(CPU)), 40)
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda _: in_fresh_process(*arguments), range(processes))) / CAPTIONS_AN_IMAGE


def job_rate(workdir: str, workers: int, batch_size: int, seconds: float) -> float:
    """Images a second of the real `train`, with one thread a worker."""
    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"CPU": {workers}}}'
    clock, name = Clock(), f"benchmark-{os.getpid()}"
    clock.follow_meter("Training")

    def stop_in_time() -> None:
        while not clock.marks or time.monotonic() - clock.marks[0][0] < seconds:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_in_time, daemon=True).start()
    with suppress(SystemExit):
        ray_caption.train(workdir, model=MODEL, name=name, workers=workers, batch_size=batch_size)
    files.delete_folder(WorkDir.open(workdir).run_folder(name))
    return clock.rate() * batch_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir")
    parser.add_argument("--precisions", nargs="*", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def contender(function: str, *arguments: object) -> functools.partial[float]:
        return functools.partial(in_fresh_process, f"{__spec__.name}:{function}", options.workdir, *arguments)

    for precision in options.precisions:
        loops = {f"{loop}, {precision}": contender("step_rate", loop, precision, 24) for loop in ("ours", "textbook")}
        print_ratio(take_turns(loops, options.rounds, "captions/s"), *loops)

    size = SETTINGS.batch_size
    teams = {
        f"{n} x {each} images": contender("job_rate", n, n * each, 60)
        for n, each in [(1, size), (2, size), (2, size // 2)]
    }
    apart = {f"{n} apart": contender("apart_rate", n) for n in (2, 1)}
    figures, (one, *others) = take_turns(teams | apart, options.rounds, "images/s"), teams
    for pair in [*((two, one) for two in others), apart]:
        print_ratio(figures, *pair)


if __name__ == "__main__":
    main()
