"""What the driver spends on each million captions and grids. A stub stands in for the networks.

python -m benchmarks.driver

Ray is told that it has GPUs, so that parts are sized as on a GPU cluster. The images are tiny, so that two cores can
decode them, but a block holds as many as it would of 224 pixels. The driver's time goes with the number of blocks.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

import ray_caption
from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.batch import writer
from ray_caption.distributed.runtime import connect
from ray_caption.distributed.scope import ray_scope
from ray_caption.storage.tables import CORPUS, conform, read_parquet, write_parquet
from tests.support import stub_model
from tests.support.collection import write_shards, write_tiny_model
from tests.support.scenes import write_dataset
from tests.support.tiny import write_backbone


def count_bytes_handled() -> list[int]:
    """Of all that reaches the driver's writer, and of all that it reads back."""
    sizes, add, read = [], writer.PartWriter.add, writer.read_parquet

    def counted(table: pa.Table) -> pa.Table:
        sizes.append(table.nbytes)
        return table

    writer.PartWriter.add = lambda self, block: add(self, counted(block))
    writer.read_parquet = lambda path: counted(read(path))
    return sizes


def measure(label: str, run: Callable[[], BatchRun]) -> None:
    """The main thread lists, plans and writes. The others are nearly all Ray's, and also poll while they wait."""
    clocks = (time.monotonic, time.process_time, time.thread_time)
    started = [clock() for clock in clocks]
    done = run().succeeded
    seconds, cpu_seconds, main_thread = (clock() - start for clock, start in zip(clocks, started, strict=True))
    print(f"{label}: {done:,} in {seconds:.0f} s; the driver took {cpu_seconds * 1e6 / done:.0f} CPU-seconds a million")
    print(f"Its main thread took {main_thread * 1e6 / done:.0f} of them", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--channels", type=int, default=16, help="of a grid; the starter's has 1,536")
    options = parser.parse_args()
    os.environ.update(RAY_ADDRESS="local", RAY_OVERRIDE_RESOURCES='{"GPU": 2}', STUB_CHANNELS=str(options.channels))
    os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), CUDA_VISIBLE_DEVICES="0,1")
    stub_model.use_stub()
    with tempfile.TemporaryDirectory() as scratch, ray_scope():
        folder = Path(scratch)
        model, shards = write_tiny_model(folder), write_shards(folder / "shards", options.images)
        connect()
        measure("caption", lambda: ray_caption.caption(shards, folder / "out", model=model))

        ray_caption.prepare(write_dataset(folder / "data", 20, 2), folder / "work")
        uris = pa.concat_tables(read_parquet(str(part), ["uri"]) for part in folder.glob("out/*.parquet"))
        write_parquet(str(folder / "work/corpus.parquet"), conform(uris, CORPUS))
        # Ray cuts results into blocks no larger than the pixels', so an image must outweigh its grid, as real ones do.
        grid_bytes = 2 * stub_model.CELLS * options.channels
        backbone = write_backbone(folder / "wider", size=32 * math.ceil(math.sqrt(grid_bytes / 3) / 32))
        sizes = count_bytes_handled()
        measure("extract", lambda: ray_caption.extract(folder / "work", backbone=backbone))
        print(f"It handled {sum(sizes) / options.images:.0f} bytes an image, of grids of {grid_bytes:,}")


if __name__ == "__main__":
    main()
