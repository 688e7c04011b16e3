"""How soon work starts on 200,000 keys under 100 prefixes, with 50 ms added to every request. It needs MinIO.

python -m benchmarks.s3_listing
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil

from ray_caption.storage import files, s3
from tests.support.collection import photo, write_tiny_model
from tests.support.proxy import proxy
from tests.support.running import running, wait_for
from tests.support.s3_server import S3Server, aws_environment, free_port
from tests.support.shards import write_tar

PREFIXES, PHOTOS = 100, "s3://bucket/photos"
WORKERS_NICENESS = 15
"""Ray's. MinIO lists ahead on a whole core, and at its usual priority it starves the workers as they start."""


def upload(folder: Path, keys: int) -> None:
    """MinIO unpacks a tar file that has this mark, which is far quicker than a request for each key."""
    s3.client().create_bucket(Bucket="bucket")
    for prefix in range(PREFIXES):
        members = [(f"photos/{prefix:03}/{number:06}.jpg", photo(0)) for number in range(keys // PREFIXES)]
        data = write_tar(folder / "upload.tar", members).read_bytes()
        s3.client().put_object(Bucket="bucket", Key="upload.tar", Body=data, Metadata={"snowball-auto-extract": "true"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=200_000)
    keys, reads = parser.parse_args().keys, []

    def note_read(method: str, path: str) -> None:
        if path.endswith(".jpg") and "?" not in path:
            reads.append(time.monotonic())

    with (
        tempfile.TemporaryDirectory() as scratch,
        S3Server(folder := Path(scratch), free_port()) as server,
        proxy(server.port, delay=0.05, refuse=note_read) as port,
    ):
        os.environ.update(aws_environment(port), RAY_ADDRESS="local")
        model = write_tiny_model(folder)
        upload(folder, keys)
        for label, walk in {"A page at a time": files.walk, "Side by side": files.walk_quickly}.items():
            started = time.monotonic()
            assert sum(1 for _ in walk(PHOTOS, print, None)) == keys
            print(f"{label}: listed in {time.monotonic() - started:.1f} s", flush=True)
        for priority in (0, WORKERS_NICENESS):
            for thread in psutil.Process(server.pid).threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, priority)
            for turn in range(3):
                reads.clear()
                started, output = time.monotonic(), f"s3://bucket/out-{priority}-{turn}"
                with running(folder / "log", "caption", PHOTOS, "-o", output, "--model", model):
                    wait_for(lambda: reads)
                print(f"Server at niceness {priority}: the first photo was read after {reads[0] - started:.1f} s")
                time.sleep(3)  # For the requests of the ended job


if __name__ == "__main__":
    main()
