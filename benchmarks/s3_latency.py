"""Throughput against one read at a time, with 50 ms added to every request to a loopback S3 server.

python -m benchmarks.s3_latency
"""

import argparse
import functools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray_caption
from benchmarks.collection import DISTINCT_IMAGES, photo, write_tiny_model
from ray_caption.distributed.runtime import connect
from ray_caption.distributed.scope import ray_scope
from ray_caption.storage import s3
from tests.support.proxy import proxy
from tests.support.s3_server import S3Server, aws_environment, free_port

ONE_AT_A_TIME = {"workers": 1, "reads_in_flight": 1, "limit": 500, "batch_size": 25}


def upload(number: int) -> None:
    s3.client().put_object(Bucket="bucket", Key=f"photos/{number}.jpg", Body=photo(number % DISTINCT_IMAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=5000)
    objects = parser.parse_args().objects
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
        caption = functools.partial(ray_caption.caption, "s3://bucket/photos", model=model, max_words=8)
        # Leaving the start-up out of the slow run alone can only lower the ratio.
        slow = caption("s3://bucket/slow", **ONE_AT_A_TIME).images_per_second
        started = time.monotonic()
        assert caption("s3://bucket/fast").succeeded == objects
        fast = objects / (time.monotonic() - started)
    print(f"One read at a time: {slow:.1f} images/s in steady state")
    print(f"Default: {fast:.1f} images/s from the listing to the last commit, {fast / slow:.1f} times as many")


if __name__ == "__main__":
    main()
