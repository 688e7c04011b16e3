"""Both papers' ablations under one training budget, as Markdown tables. Run it again to resume.

python -m benchmarks.ablations jobs/flickr8k-ablations.yaml
"""

import argparse
import functools
import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import ray_caption
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job, parse_assignment
from ray_caption.config.settings import Job
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.metrics.scores import cider_by_image, interval
from ray_caption.storage import files
from tests.support.ablation_rows import ROWS

ALL_WORDS = {"kind": "all", "words": 1000}
TOPIC_SETS = {
    "in-sample": {"folds": 1},
    **{source: ALL_WORDS | {"source": source} for source in ("fcn", "rk", "knn", "truth")},
    "nouns": {},  # Last, as a later `train` takes the last set made.
}


# The first of each pair is the better one in its paper. The in-sample pair is our own expectation.
PAIRS = (
    "input>baseline output>input input-output>output topic>baseline topic-gate>topic no-gate>input-output "
    "simnet>no-gate simnet>baseline simnet>all-words simnet>in-sample simnet>att-fcn att-fcn>att-rk att-fcn>att-knn "
    "att-fcn>max-fcn att-fcn>con-fcn att-truth>att-fcn"
)


def train_row(job: Job, topic_sets: dict[str, str], cores: int, name: str) -> dict[str, Any]:
    """Train what is left of a row, and caption the test split once for its model."""
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": cores})
    row, run = ROWS[name], f"ablation-{name}"
    settings = job.train.given() | {"name": run, "topic_set": topic_sets[row.topics]}
    trained = ray_caption.train(job.workdir, model=job.model.given() | row.model, **settings)
    kept = files.join(files.parent(trained.model), f"test-{load_model(trained.model).id}.json")
    if not files.stat(kept):
        import torch

        torch.set_num_threads(cores)
        files.write_bytes(kept, json.dumps(vars(ray_caption.analyse(job.workdir, name=run, split="test"))).encode())
    return json.loads(files.read_bytes(kept)) | {"validation": trained.validation_cider}


def print_tables(results: dict[str, dict[str, Any]], references: dict[str, list[str]]) -> None:
    print(
        "| Model | Validation CIDEr | Test CIDEr | 95% interval | Topic precision, recall, F1 |\n|---|---|---|---|---|"
    )
    by_image = {}
    for name, found in results.items():
        by_image[name] = cider_by_image(list(found["captions"].values()), [references[i] for i in found["captions"]])
        quality = ", ".join(f"{value:.2f}" for value in found["topics"].values())
        scores = "{:.3f} | {:.3f} | {:.3f} to {:.3f}".format(
            found["validation"], found["cider"], *found["cider_interval"]
        )
        print(f"| {ROWS[name].title} | {scores} | {quality} |")
    print("\n| Expected to be better | Than | Test CIDEr gained | 95% interval | Ordering |\n|---|---|---|---|---|")
    for better, worse in (pair.split(">") for pair in PAIRS.split()):
        low, high = interval(gain := by_image[better] - by_image[worse])
        verdict = "held" if low > 0 else "reversed" if high < 0 else "within noise"
        figures = f"{gain.mean():+.3f} | {low:+.3f} to {high:+.3f}"
        print(f"| {ROWS[better].title} | {ROWS[worse].title} | {figures} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--at-once", type=int, default=2, help="rows trained side by side, each on its own Ray")
    options = parser.parse_args()
    job = load_job(options.job, dict(map(parse_assignment, options.set)))
    with ray_scope():
        ray_caption.prepare(workdir=job.workdir, **job.prepare.given())
        ray_caption.extract(job.workdir, **job.extract.given())
        topic_sets = {
            name: ray_caption.topics(job.workdir, **job.topics.given() | own).id for name, own in TOPIC_SETS.items()
        }
    cores = max(1, os.cpu_count() // options.at_once)
    with ProcessPoolExecutor(options.at_once, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(ROWS, pool.map(functools.partial(train_row, job, topic_sets, cores), ROWS), strict=True))
    print_tables(results, {image.image_id: image.captions for image in WorkDir.open(job.workdir).corpus()})


if __name__ == "__main__":
    main()
