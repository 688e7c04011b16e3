"""Calibrating a backbone for int8, on a sample of the training photos."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ray_caption.artifacts.backbone_files import BackboneFiles, BackboneSpec, fetch_pinned_backbone
from ray_caption.artifacts.model_folder import CALIBRATION_FILE
from ray_caption.artifacts.training_run import MODEL_FOLDER
from ray_caption.artifacts.workdir import TopicSet, WorkDir
from ray_caption.captioners.encoding.int8 import SAFE_WEIGHT, calibrate, quantise
from ray_caption.datasets.corpus import hash_fraction
from ray_caption.errors import RayCaptionError
from ray_caption.images.loading import load_pixels
from ray_caption.models.backbone import Backbone
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.training.data.task import TrainingTask

RunOnWorker = Callable[[Callable[[], Any]], Any]
Ranges = dict[str, Tensor]

_PHOTOS = 144
_CHECK_EVERY = 9
_MIN_COSINE = 0.97
_SENSITIVITY_PHOTOS = 2
_MAX_FLOAT_SHARE = 0.1  # With more layers in float32, int8 would gain little.


def add_calibration(workdir: WorkDir, task: TrainingTask, run_on_worker: RunOnWorker) -> None:
    """A model that cannot be calibrated is still a model, so nothing here fails the run."""
    own = files.join(task.folder, MODEL_FOLDER, CALIBRATION_FILE)
    if files.stat(own):
        return
    features_id = TopicSet.load(workdir.description_path("topics", task.run.topic_set)).features
    try:
        if files.stat(workdir.calibration_path(features_id)):  # The model will be given the grids that it learned from.
            calibration = files.read_bytes(workdir.calibration_path(features_id))
        else:
            uris = [task.uris[image] for image in task.training]
            calibration = calibrate_backbone(workdir, task.description.backbone, uris, run_on_worker)
        files.write_bytes(own, calibration)
    except (RayCaptionError, OSError, ValueError) as error:
        log.warning("On a CPU this model will caption in float32, not int8. %s", error)


def calibrate_backbone(workdir: WorkDir, spec: BackboneSpec, uris: Sequence[str], run_on_worker: RunOnWorker) -> bytes:
    """The int8 ranges over a sample of these photos. Raises ValueError if int8 does not suit the backbone."""
    sample = sorted(uris, key=lambda uri: hash_fraction(files.name(uri), "calibration"))[:_PHOTOS]
    cached = files.join(workdir.path, "_calibrations", f"{fingerprint(spec.id, sample)}.safetensors")
    if not files.stat(cached):
        log.info("Calibrating the backbone for int8, which is fast on CPUs. With a large one this takes minutes.")
        source = fetch_pinned_backbone(spec)
        files.write_bytes(cached, run_on_worker(functools.partial(_calibration, source, sample)))
    return files.read_bytes(cached)


def _calibration(source: BackboneFiles, uris: Sequence[str]) -> bytes:
    backbone = Backbone(source).to(memory_format=torch.channels_last)
    pixels = torch.from_numpy(load_pixels(uris, source.spec.preprocessing)[0])
    if len(pixels) < 2 * _CHECK_EVERY:
        raise ValueError(f"Calibration takes {2 * _CHECK_EVERY} training photos, and {len(pixels)} could be read.")
    checked = np.arange(len(pixels)) % _CHECK_EVERY == 0
    fitted, held_back = pixels[~checked], pixels[checked]
    ranges = safetensors.torch.load(calibrate(backbone, fitted))
    cosine = _cosine_meter(backbone, held_back)
    suspects = _most_sensitive(backbone, dict(ranges), fitted[:_SENSITIVITY_PHOTOS])
    # A few layers often cause most of the error. A layer without ranges stays in float32.
    while not (kept := cosine(ranges)) >= _MIN_COSINE:
        layer = next(suspects, None)
        if layer is None:
            raise ValueError(f"In int8 its grids move too far (cosine {kept:.3f}).")
        del ranges[layer]
    return safetensors.torch.save(ranges)


def _most_sensitive(backbone: Backbone, ranges: Ranges, pixels: Tensor) -> Iterator[str]:
    """The layers that move the grids most when rounded alone, worst first. Ranking is slow, so it waits until asked."""
    cosine = _cosine_meter(backbone, pixels)
    ranked = sorted(ranges, key=lambda layer: cosine({layer: ranges[layer]}))
    yield from ranked[: math.ceil(len(ranked) * _MAX_FLOAT_SHARE)]


def _cosine_meter(backbone: Backbone, pixels: Tensor) -> Callable[[Ranges], float]:
    """A function that tells how near these photos' grids stay to float32, with the given layers in int8."""
    exact = backbone(pixels).grids().flatten(1)

    def cosine(ranges: Ranges) -> float:
        try:
            # The coarser form, so that the check holds on any CPU.
            rounded = quantise(backbone, safetensors.torch.save(ranges), SAFE_WEIGHT)(pixels)
        except Exception as error:  # Tracing an arbitrary network raises anything.
            raise ValueError(f"Its backbone cannot be traced: {error}") from None
        return float(torch.cosine_similarity(exact, rounded.grids().flatten(1)).mean())

    return cosine
