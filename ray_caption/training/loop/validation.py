"""Running a model over the images of a work folder."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.config.settings import DecodingSettings
from ray_caption.metrics.scores import cider
from ray_caption.models.backbone import Backbone
from ray_caption.models.devices import autocast
from ray_caption.training.data.stores import Indices, InputStore, PixelStore
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.data.windows import ordered_windows, read_in_process, stream_batches
from ray_caption.training.loop import collectives
from ray_caption.training.loop.networks import Networks
from ray_caption.training.loop.objectives import stored_inputs

VALIDATION_BATCH = 50


@torch.inference_mode()
def validate(
    networks: Networks, task: TrainingTask, batches: Iterable[tuple[Indices, Tensor]], dtype: torch.dtype
) -> tuple[float | None, int]:
    """CIDEr over every worker's share of the validation images, and their number."""
    networks.trained.eval()
    model, decoding = networks.model, DecodingSettings()
    own_share: dict[int, str] = {}
    for images, inputs in batches:
        with autocast(inputs.device, dtype):
            decoded = model.caption(networks.grids(inputs), decoding, *stored_inputs(task, images, model))
        own_share.update(zip(images.tolist(), (best for best, *_ in model.texts(decoded, decoding)), strict=True))
    written = {image: text for share in collectives.all_gather(own_share) for image, text in share.items()}
    if not written:
        return None, 0
    # Rank 0's figure is used by all, so that they cannot disagree about when to stop.
    references = [task.captions[image] for image in written]
    score = cider(list(written.values()), references) if collectives.rank() == 0 else None
    return collectives.broadcast(score), len(written)


class GridReader:
    """The grids that a trained model's decoder reads: the stored ones, or those of its fine-tuned backbone."""

    def __init__(self, model: StoredModel, stored: InputStore, uris: list[str], device: torch.device) -> None:
        tuned = model.tuned_backbone()
        self.reads_photos = tuned is not None
        self._store = PixelStore(uris, tuned.spec.preprocessing) if tuned else stored
        self._backbone = Backbone(tuned).to(device) if tuned else None
        self._device = device

    def batches(self, images: Indices) -> Iterator[tuple[Indices, Tensor]]:
        windows = ordered_windows(images, VALIDATION_BATCH)
        for batch, inputs in stream_batches(self._store, windows, read_in_process, self._device):
            yield batch, self._backbone(inputs).grids() if self._backbone else inputs
