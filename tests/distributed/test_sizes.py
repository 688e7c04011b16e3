"""How many images move at once, and what an actor says while it starts."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import ray_caption
from ray_caption.batch.devices import ActorNeeds, network_needs
from ray_caption.batch.predictor import ImageWork, PredictorSpec
from ray_caption.config.settings import BatchSettings
from ray_caption.distributed.cluster.sizing import Node, size_inference
from ray_caption.distributed.data import batch_job
from ray_caption.distributed.data.sizes import fit_sizes
from ray_caption.progress import log
from tests.support.local import rows_by_name
from tests.support.scenes import write_photos

OURS, PROMPTED = network_needs(["vit_base"]), ActorNeeds(cpu_batch=8, gpu_batch=32)
GPU_NODE, CPU_NODE = Node(4, 1, 16 * 2**30), Node(4, 0, 16 * 2**30)


def sizes_of(node, images, needs=OURS, **settings):
    """On ten such nodes, with Ray's usual object store, for images of 224 pixels."""
    inputs = SimpleNamespace(decode_options=lambda _: SimpleNamespace(size=224, jpeg_quality=None))
    work = ImageWork("Captioning", "out", SimpleNamespace(needs=needs, inputs=inputs), BatchSettings(**settings))
    return fit_sizes(work, size_inference([node] * 10, images, None, needs), images, 10 * 0.3 * node.memory)


@pytest.mark.parametrize(
    ("node", "images", "more", "block", "bundle"),
    [
        pytest.param(GPU_NODE, 10**7, {}, 1024, 4096, id="a long job on GPUs"),
        pytest.param(GPU_NODE, 50_000, {}, 512, 512, id="a short one would wait for its last bundle"),
        pytest.param(Node(4, 1, 8 * 2**30), 10**7, {}, 1024, 1024, id="no room in the object store"),
        pytest.param(GPU_NODE, 10**7, {"commit_seconds": 11}, 1024, 2048, id="a kill may lose less"),
        pytest.param(GPU_NODE, 10**7, {"needs": PROMPTED}, 32, 32, id="a slow model on GPUs"),
        pytest.param(GPU_NODE, 10**7, {"batch_size": 100}, 100, 100, id="the user's batch"),
        pytest.param(CPU_NODE, 10**7, {}, 64, 64, id="a long job on CPUs"),
        pytest.param(CPU_NODE, 20_000, {}, 16, 16, id="a short job on CPUs"),
        pytest.param(CPU_NODE, 10**7, {"needs": PROMPTED}, 8, 8, id="a slow model on CPUs"),
    ],
)
def test_sizes(node, images, more, block, bundle):
    sizes = sizes_of(node, images, **more)
    assert (sizes.block_rows, sizes.bundle_rows) == (block, bundle)


def test_bundles_give_each_image_its_own_row(ray_cluster, caption, tiny_model, tmp_path, monkeypatch):
    write_photos(tmp_path / "photos", range(45))
    (tmp_path / "photos/broken.jpg").write_bytes(b"no image")
    arrived, publish = [], batch_job.publish_progress

    def in_bundles(work, *others):
        bytes_each = 3 * work.decode_options.size**2
        return fit_sizes(work, *others)._replace(block_rows=4, block_bytes=4 * bytes_each, task_rows=10, bundle_rows=16)

    def noted(blocks, output):
        for block in publish(blocks, output):
            arrived.append(len(block))
            yield block

    monkeypatch.setattr(batch_job, "fit_sizes", in_bundles)
    monkeypatch.setattr(batch_job, "publish_progress", noted)
    ray_caption.caption(tmp_path / "photos", tmp_path / "bundled", model=tiny_model, precision="float32", workers=1)
    caption(tmp_path / "photos", tmp_path / "plain", precision="float32")
    bundled, plain = rows_by_name(tmp_path / "bundled"), rows_by_name(tmp_path / "plain")
    assert sum(arrived) == len(bundled) == 46 and max(arrived) >= 16
    for name, row in plain.items():
        assert (bundled[name]["caption"], bundled[name]["error"]) == (row["caption"], row["error"])
        assert bundled[name]["score"] == pytest.approx(row["score"], abs=1e-4)


def test_the_driver_tells_of_a_compile_while_it_goes_on(ray_cluster, tiny_model, tmp_path, monkeypatch, caplog):
    heard = str(tmp_path / "heard")

    @dataclass(frozen=True)
    class Compiling(PredictorSpec):
        inputs: object = None

        def precision_on(self, device):
            return "float32"

        def build(self, device):
            log.info("Compiling.")
            deadline = time.monotonic() + 60
            while not Path(heard).exists() and time.monotonic() < deadline:
                time.sleep(0.1)
            return lambda pixels, uris: {
                "caption": pa.array([f"heard: {Path(heard).exists()}"]),
                "confidence": pa.nulls(1, pa.float32()),
            }

    def hear(record):
        if record.getMessage() == "Compiling.":
            Path(heard).touch()
        return True

    process = batch_job.process_images
    monkeypatch.setattr(
        batch_job, "process_images", lambda work, plan: process(replace(work, model=Compiling(work.model.inputs)), plan)
    )
    caplog.set_level("INFO", "ray_caption")
    monkeypatch.setattr(caplog.handler, "filters", [hear])
    ray_caption.caption(write_photos(tmp_path / "photos", [0]).popitem()[0], tmp_path / "out", model=tiny_model)
    assert [row["caption"] for row in rows_by_name(tmp_path / "out").values()] == ["heard: True"]
    assert caplog.messages.count("Compiling.") == 1
