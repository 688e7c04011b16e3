"""How soon work starts on 200,000 keys under 100 prefixes, with 50 ms added to every request. It needs MinIO.

python -m benchmarks.s3_listing
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from ray_caption.storage import files, s3
from tests.support.collection import photo, write_tiny_model
from tests.support.proxy import proxy
from tests.support.running import running, wait_for
from tests.support.s3_server import S3Server, aws_environment, free_port
from tests.support.shards import write_tar

PREFIXES, PHOTOS = 100, "s3://bucket/photos"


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
        started = time.monotonic()
        with running(folder / "log", "caption", PHOTOS, "-o", "s3://bucket/out", "--model", model):
            wait_for(lambda: reads)
        print(f"`caption` read its first photo after {reads[0] - started:.1f} s, with the start of Ray")


if __name__ == "__main__":
    main()
