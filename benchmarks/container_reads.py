"""How much `extract` reads of a shuffled corpus of shards, and of Parquet, against their size. It runs on real Ray.

python -m benchmarks.container_reads

Local reads are counted in every process by a `sitecustomize` module, and S3's at a proxy in front of the server.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption.storage import files, s3
from tests.support.collection import DISTINCT_IMAGES, photo
from tests.support.proxy import proxy
from tests.support.s3_server import S3Server, aws_environment, free_port
from tests.support.shards import write_tar
from tests.support.tiny import write_backbone

CONTAINERS, IMAGES_EACH, PADDING = 4, 1000, 11_000
COUNT_LOCAL_READS = """
import builtins, io, os

class Counted(io.FileIO):
    def readinto(self, buffer):
        count = super().readinto(buffer)
        with real_open(os.environ["READ_LOG"], "a") as log:
            print(count, file=log)
        return count

def counting_open(path, mode="r", *rest, **options):
    if mode == "rb" and "/containers/" in str(path):
        return io.BufferedReader(Counted(path))
    return real_open(path, mode, *rest, **options)

real_open, builtins.open = builtins.open, counting_open
"""


def write_containers(folder: Path, kind: str) -> list[Path]:
    folder.mkdir(parents=True)
    chance = random.Random(0)
    for number in range(CONTAINERS):
        images = [photo(n % DISTINCT_IMAGES) + chance.randbytes(PADDING) for n in range(IMAGES_EACH)]
        if kind == "tar":
            members = [((f"{n}.jpg", image), (f"{n}.txt", b"a ball")) for n, image in enumerate(images)]
            write_tar(folder / f"{number}.tar", [member for pair in members for member in pair])
        else:  # One row group each, which is the worst case
            pq.write_table(pa.table({"image": images, "text": ["a ball"] * IMAGES_EACH}), folder / f"{number}.parquet")
    return sorted(folder.iterdir())


def run(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "ray_caption", *map(str, arguments)], check=True, capture_output=True)


def main() -> None:
    downloaded: list[int] = []

    def count(path: str, data: bytes) -> None:
        downloaded.append(len(data) if "/containers/" in path else 0)

    with (
        tempfile.TemporaryDirectory() as scratch,
        S3Server(Path(scratch), free_port()) as server,
        proxy(server.port, on_reply=count) as port,
    ):
        folder, log = Path(scratch), Path(scratch, "reads")
        (folder / "sitecustomize.py").write_text(COUNT_LOCAL_READS)
        os.environ.update(aws_environment(port), PYTHONPATH=scratch, READ_LOG=str(log), RAY_ADDRESS="local")
        backbone = write_backbone(folder / "backbone", size=16, output_stride=32)
        s3.client().create_bucket(Bucket="bucket")
        for kind in ("tar", "parquet"):
            paths = write_containers(folder / "containers" / kind, kind)
            size = sum(path.stat().st_size for path in paths)
            for path in paths:
                files.write_bytes(f"s3://bucket/containers/{kind}/{path.name}", path.read_bytes())
            for place, root in {"local": scratch, "S3": "s3://bucket"}.items():
                work = folder / f"{kind}-{place}"
                run("prepare", f"{root}/containers/{kind}", "-o", work)
                log.write_text("")
                downloaded.clear()
                run("extract", work, "--backbone", backbone)
                read = sum(downloaded) + sum(map(int, log.read_text().split()))
                print(f"{kind}, {place}: read {read / size:.2f} times the {size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
