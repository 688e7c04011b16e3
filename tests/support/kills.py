"""SIGKILL at seeded random moments, on a local cluster of a head and two nodes. Exits 1 unless the output is exact.

python -m tests.support.kills
python -m tests.support.kills --stage extract
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import ray_caption
from cluster.local import BUCKET, add_worker, minio, ray_nodes
from ray_caption.artifacts.model_folder import load_model
from ray_caption.sources.containers.index import index_container
from ray_caption.storage import files
from ray_caption.storage.tables import CORPUS, conform, write_parquet
from tests.support.collection import DISTINCT_IMAGES, caption_command, write_shards, write_tiny_model
from tests.support.scenes import write_dataset

VICTIMS = ("driver", "actor", "node")
PATIENCE_SECONDS = 400
OFTEN = ["--set", "commit_seconds=0.2", "--set", "batch_size=100"]


class Caption:
    """`caption` into a local folder."""

    def __init__(self, folder, model):
        self.output, self.model_id = str(folder / "out"), load_model(str(model)).id
        self.command = caption_command(folder / "shards", "-o", self.output, "--model", model, *OFTEN, "--upgrade")

    def done(self, rows):
        return rows[rows.caption.notna() & (rows.model_id == self.model_id)]

    def values(self, rows):
        return rows.score


class Extract:
    """`extract` into a work folder on S3."""

    def __init__(self, folder, model):
        work = f"s3://{BUCKET}/work"
        ray_caption.prepare(write_dataset(folder / "data", 20, 2), work)
        members = [index_container(str(shard), 10**6).items for shard in sorted((folder / "shards").iterdir())]
        write_parquet(f"{work}/corpus.parquet", conform(pa.concat_tables(members), CORPUS))
        self.output = f"{work}/features"
        self.command = [sys.executable, "-m", "ray_caption", "extract", work, "--backbone", folder / "backbone", *OFTEN]

    def done(self, rows):
        return rows[rows.grid.notna()]

    def values(self, rows):
        return rows.grid.map(lambda grid: np.frombuffer(grid, np.float16).mean(dtype=np.float32))


class Job:
    """One command, which is run again whenever it ends early, and a reader that keeps looking at its output."""

    def __init__(self, cluster, stage, findings):
        self.cluster, self.stage, self.findings = cluster, stage, findings
        self.parts = {}
        self.start()

    def start(self):
        self.driver = subprocess.Popen(self.stage.command, env=os.environ | {"RAY_ADDRESS": self.cluster.address})

    def stored(self):
        return list(files.walk(self.stage.output, on_unreadable=lambda *_: None))

    def rows(self):
        """None before the first part. A part is read again only when it has changed."""
        parts = [info for info in self.stored() if files.name(info.path).startswith("part-")]
        for info in set(parts) - self.parts.keys():
            try:
                self.parts[info] = pq.read_table(pa.BufferReader(files.read_bytes(info.path)))
            except pa.ArrowException:
                self.findings["unreadable files"] += 1
        tables = [self.parts[info] for info in parts if info in self.parts]
        return pa.concat_tables(tables).to_pandas() if tables else None

    def rows_written(self):
        rows = self.rows()
        if rows is None:
            return 0
        self.findings["duplicated"] += int(rows.uri.duplicated().sum())
        return len(self.stage.done(rows))

    def wait_for(self, rows):
        """Until so many rows are written; with None, until the command has succeeded."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.driver.poll() != 0 and (rows is None or self.rows_written() < rows):
            if time.monotonic() > deadline:
                raise TimeoutError("the job hangs")
            if self.driver.returncode:
                self.findings["reruns after a driver's own failure"] += self.driver.returncode > 0
                self.start()
            time.sleep(0.3)

    def kill(self, victim, chance):
        """Returns whether there was something to kill."""
        if self.driver.poll() is not None:
            return False
        if victim == "driver":
            self.driver.kill()
            self.driver.wait()
            self.start()
        elif victim == "node":
            self.cluster.remove_node(chance.choice(list(self.cluster.worker_nodes)), allow_graceful=False)
            add_worker(self.cluster, wait=False)
        else:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "_ModelActor" in " ".join(process.cmdline()):
                        process.kill()
                        return True
            return False
        return True


def torment(job, images, kills, chance, label):
    victims = [VICTIMS[number % len(VICTIMS)] for number in range(kills)]
    chance.shuffle(victims)
    try:
        for number, victim in enumerate(victims):
            # One moment in each equal stretch of the job, at a random phase of its commits.
            job.wait_for(max(job.rows_written() + 1, int((number + chance.random()) / (kills + 1) * images)))
            time.sleep(chance.random() * 0.2)
            written = job.rows_written()
            if job.kill(victim, chance):
                job.findings[f"{label}: {victim} kills"] += 1
                job.findings[f"{label}: kills with some but not all rows written"] += 0 < written < images
                print(f"{label}: killed the {victim} at {written:,} rows", file=sys.stderr)
        job.wait_for(None)
    finally:
        job.driver.kill()
    job.findings["duplicated"] += int(job.rows().uri.duplicated().sum())
    done = job.stage.done(job.rows())
    numbers = done.uri.str.extract(r"tar://(\d+)")[0].astype(int)
    job.findings["lost"] += len(set(range(images)) - set(numbers))
    job.findings["staged files left"] += sum("/_staged/" in info.path for info in job.stored())
    # Copies of one image must agree, or a result landed in the wrong row.
    values = job.stage.values(done)
    typical = values.groupby(numbers % DISTINCT_IMAGES).transform("median")
    job.findings["in the wrong row"] += int(((values - typical).abs() > 1e-3).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=["caption", "extract"], default="caption")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--upgrade-kills", type=int, default=3, help="further kills while --upgrade replaces captions")
    parser.add_argument("--images", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, findings = random.Random(options.seed), Counter({"unreadable files": 0})
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        kind, rounds = Caption, {"first run": options.kills, "upgrade": options.upgrade_kills}
        if options.stage == "extract":
            kind, rounds = Extract, {"first run": options.kills}
            stack.enter_context(minio(folder))
        cluster = stack.enter_context(ray_nodes(dashboard=False))
        write_shards(folder / "shards", options.images)
        for seed, (label, kills) in enumerate(rounds.items()):
            if kills:
                job = Job(cluster, kind(folder, write_tiny_model(folder, seed)), findings)
                torment(job, options.images, kills, chance, label)
    print(json.dumps(findings, indent=1, sort_keys=True))
    faults = ("lost", "duplicated", "unreadable files", "in the wrong row", "staged files left")
    sys.exit(any(findings[fault] for fault in faults))


if __name__ == "__main__":
    main()
