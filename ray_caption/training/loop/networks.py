"""The networks that a training worker builds from its task."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.models.backbone import Backbone
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.fine_tuning import WithBackbone
from ray_caption.training.loop.phases import PHASES


@dataclass(frozen=True)
class Networks:
    """The model, and which part of it the optimiser changes."""

    model: CaptioningModel
    trained: nn.Module
    """The decoder, with the backbone while that is fine-tuned."""
    backbone: Backbone | None
    """Present when the task's store holds pixels."""

    def grids(self, inputs: Tensor) -> Tensor:
        return self.backbone(inputs).grids() if self.backbone else inputs

    def to_stored(self, cider: float | None) -> StoredModel:
        scores = {} if cider is None else {"val_CIDEr": cider}
        return self.model.to_stored(scores, self.backbone.network if self.backbone else None)


def build_networks(task: TrainingTask, device: torch.device) -> Networks:
    model = CaptioningModel(task.description, task.name_list)
    if model.extractor and task.extractor:
        model.extractor.load_state_dict(safetensors.torch.load(task.extractor))
    if task.initial:
        model.decoder.start_from(safetensors.torch.load(task.initial))
    backbone = Backbone(task.backbone).to(device) if task.backbone else None
    trained: nn.Module = model.to(device).decoder
    if backbone and PHASES[task.run.phase].trains_backbone:
        trained = WithBackbone(backbone, model.decoder, task.run.train.fine_tune_layers)
    return Networks(model, trained, backbone)
