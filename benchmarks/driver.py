"""What the driver spends on each million captions and grids. A stub stands in for the networks.

python -m benchmarks.driver

Ray is told that it has GPUs, so that parts are sized as on a GPU cluster. The images are tiny, so that two cores can
decode them, but a block holds as many as it would of 224 pixels, and a bundle as many as on nodes with four cores and
16 GiB for each GPU. The driver's time goes with the number of those, and with the clock: Ray Data polls ten times a
second. That share is measured apart, in a job whose model only sleeps.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pyarrow as pa

import ray_caption
from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.batch import writer
from ray_caption.distributed.cluster.runtime import connect
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.storage.tables import CORPUS, conform, read_parquet, write_parquet
from tests.support import stub_model
from tests.support.collection import write_shards, write_tiny_model
from tests.support.scenes import write_dataset, write_photos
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


def cpu_share_while_waiting(run: Callable[[], object], hold: Path) -> float:
    """Of one core, over 15 seconds in the middle of a job of one block."""
    with mock.patch.dict(os.environ, STUB_HOLD=str(hold), STUB_SECONDS="30"), ThreadPoolExecutor(1) as pool:

        def watch() -> float:
            time.sleep(12)
            started = time.process_time()
            time.sleep(15)
            return (time.process_time() - started) / 15

        share = pool.submit(watch)
        run()
        return share.result()


def measure(label: str, run: Callable[[], BatchRun], waiting_share: float) -> None:
    """The main thread lists, plans and writes. The others are nearly all Ray's."""
    clocks = (time.monotonic, time.process_time, time.thread_time)
    started = [clock() for clock in clocks]
    done = run().succeeded
    seconds, cpu, main_thread = ((clock() - start) * 1e6 / done for clock, start in zip(clocks, started, strict=True))
    print(f"{label}, {done:,} images: a million take {seconds:.0f} s, and {cpu:.1f} CPU-seconds of the driver")
    print(f"Its main thread has {main_thread:.1f} of them. Waiting costs {waiting_share:.1%} of a core, ", end="")
    print(f"so {cpu - waiting_share * seconds:.1f} go with the images", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--channels", type=int, default=16, help="of a grid; the starter's has 1,536")
    parser.add_argument("--no-grids", action="store_true", help="leave out `extract`")
    options = parser.parse_args()
    os.environ.update(RAY_ADDRESS="local", RAY_OVERRIDE_RESOURCES='{"GPU": 2}', STUB_CHANNELS=str(options.channels))
    os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), CUDA_VISIBLE_DEVICES="0,1")
    stub_model.use_stub()
    with tempfile.TemporaryDirectory() as scratch, ray_scope():
        folder = Path(scratch)
        model, shards = write_tiny_model(folder), write_shards(folder / "shards", options.images)
        connect()
        (one_photo,) = write_photos(folder / "one", [0])
        share = cpu_share_while_waiting(lambda: ray_caption.caption(one_photo, folder / "idle", model=model), folder)
        measure("caption", lambda: ray_caption.caption(shards, folder / "out", model=model), share)
        if options.no_grids:
            return

        ray_caption.prepare(write_dataset(folder / "data", 1, 1), folder / "work")
        tiny = write_backbone(folder / "tiny")
        share = cpu_share_while_waiting(lambda: ray_caption.extract(folder / "work", backbone=tiny), folder)
        uris = pa.concat_tables(read_parquet(str(part), ["uri"]) for part in folder.glob("out/*.parquet"))
        write_parquet(str(folder / "work/corpus.parquet"), conform(uris, CORPUS))
        # Ray cuts results into blocks no larger than the pixels', so an image must outweigh its grid, as real ones do.
        grid_bytes = 2 * stub_model.CELLS * options.channels
        backbone = write_backbone(folder / "wider", size=32 * math.ceil(math.sqrt(grid_bytes / 3) / 32))
        sizes = count_bytes_handled()
        measure("extract", lambda: ray_caption.extract(folder / "work", backbone=backbone), share)
        print(f"It handled {sum(sizes) / options.images:.0f} bytes an image, of grids of {grid_bytes:,}")


if __name__ == "__main__":
    main()
