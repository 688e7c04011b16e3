"""Throughput against one read at a time, with 50 ms added to every request to a loopback S3 server.

python -m benchmarks.s3_latency
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray_caption
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.storage import s3
from tests.support.collection import DISTINCT_IMAGES, photo, write_tiny_model
from tests.support.proxy import proxy
from tests.support.s3_server import S3Server, aws_environment, free_port

RUNS = {"default": {}, "one read at a time": {"workers": 1, "reads_in_flight": 1}}


def upload(number: int) -> None:
    s3.client().put_object(Bucket="bucket", Key=f"photos/{number}.jpg", Body=photo(number % DISTINCT_IMAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=5000)
    objects, rates = parser.parse_args().objects, []
    with (
        tempfile.TemporaryDirectory() as scratch,
        S3Server(Path(scratch), free_port()) as server,
        proxy(server.port, delay=0.05) as port,
        ray_scope(),
    ):
        os.environ.update(aws_environment(port))
        os.environ.pop("RAY_ADDRESS", None)
        model = write_tiny_model(Path(scratch))
        s3.client().create_bucket(Bucket="bucket")
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(upload, range(objects)))
        connect()
        for number, (label, settings) in enumerate(RUNS.items()):
            started = time.monotonic()
            run = ray_caption.caption(
                "s3://bucket/photos", f"s3://bucket/{number}", model=model, max_words=8, **settings
            )
            rates.append(run.succeeded / (time.monotonic() - started))
            assert run.succeeded == objects
            print(f"{label}: {rates[-1]:.1f} images/s, from the listing to the last commit", flush=True)
    print(f"Ratio: {rates[0] / rates[1]:.1f}")


if __name__ == "__main__":
    main()
