"""The last step of `train`: calibrating the model's backbone for int8, on a sample of the training photos."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ray_caption.batch.loading import load_pixels
from ray_caption.data.corpus import hash_fraction
from ray_caption.distributed.work import away_from_head
from ray_caption.errors import RayCaptionError
from ray_caption.inference.int8 import SAFE_WEIGHT, calibrate, quantise
from ray_caption.learning.history import MODEL_FOLDER
from ray_caption.learning.task import TrainingTask
from ray_caption.models.backbone import Backbone
from ray_caption.models.backbone_files import BackboneFiles, fetch_pinned_backbone
from ray_caption.models.folder import CALIBRATION_FILE
from ray_caption.progress import log
from ray_caption.stages.workdir import WorkDir
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint

_PHOTOS = 144
_CHECK_EVERY = 9
_LEAST_COSINE = 0.97


def add_calibration(workdir: WorkDir, task: TrainingTask) -> None:
    """A model that cannot be calibrated is still a model, so nothing here fails the run."""
    own, spec = files.join(task.folder, MODEL_FOLDER, CALIBRATION_FILE), task.description.backbone
    if files.stat(own):
        return
    uris = [task.uris[image] for image in task.training]
    sample = sorted(uris, key=lambda uri: hash_fraction(files.name(uri), "calibration"))[:_PHOTOS]
    shared = files.join(workdir.path, "_calibrations", f"{fingerprint(spec.id, sample)}.safetensors")
    try:
        if not files.stat(shared):
            log.info("Calibrating the model for fast captions on CPUs. With a large backbone this takes a minute.")
            source = fetch_pinned_backbone(spec)
            files.write_bytes(shared, away_from_head(functools.partial(_calibration, source, sample)))
        files.write_bytes(own, files.read_bytes(shared))
    except (RayCaptionError, OSError, ValueError) as error:
        log.warning("On a CPU this model will caption in float32, not int8. %s", error)


def _calibration(source: BackboneFiles, uris: Sequence[str]) -> bytes:
    backbone = Backbone(source).to(memory_format=torch.channels_last)
    pixels = torch.from_numpy(load_pixels(uris, source.spec.preprocessing)[0])
    if len(pixels) < 2 * _CHECK_EVERY:
        raise ValueError(f"Calibration takes {2 * _CHECK_EVERY} training photos, and {len(pixels)} could be read.")
    checked = np.arange(len(pixels)) % _CHECK_EVERY == 0
    calibration = calibrate(backbone, pixels[~checked])
    try:
        rounded = quantise(backbone, calibration, SAFE_WEIGHT)  # The coarser form, so that the check holds on any CPU.
        grids = [network(pixels[checked]).flatten(1) for network in (backbone, rounded)]
    except Exception as error:  # Tracing an arbitrary network raises anything.
        raise ValueError(f"Its backbone cannot be traced: {error}") from None
    cosine = float(torch.cosine_similarity(*grids).mean())
    if not cosine >= _LEAST_COSINE:
        raise ValueError(f"In int8 its grids move too far (cosine {cosine:.3f}).")
    return calibration
