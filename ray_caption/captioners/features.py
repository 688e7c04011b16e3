"""The model that `extract` runs: a backbone, and perhaps a trained model's topic extractor."""

from dataclasses import dataclass

from ray_caption.artifacts.backbone_files import BackboneFiles, Preprocessing, fetch_backbone, fetch_pinned_backbone
from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.batch.devices import ActorNeeds, DeviceConfig, choose_precision, network_needs
from ray_caption.batch.predictor import Predictor, PredictorSpec
from ray_caption.config.settings import DEFAULT_BACKBONE, ExtractSettings
from ray_caption.errors import InputError


@dataclass(frozen=True)
class FeatureSpec(PredictorSpec):
    """The PredictorSpec of `extract`."""

    backbone: BackboneFiles
    precision: str
    model: StoredModel | None
    calibration: bytes | None

    @property
    def inputs(self) -> Preprocessing:
        return self.backbone.spec.preprocessing

    @property
    def needs(self) -> ActorNeeds:
        return network_needs([self.backbone.spec.architecture])

    def precision_on(self, device: str) -> str:
        return choose_precision(self.precision, device, calibrated=False)  # int8 must be asked for.

    def build(self, device: DeviceConfig) -> Predictor:
        from ray_caption.captioners.predictors import FeaturePredictor

        return FeaturePredictor(device, self.backbone, self.model, self.calibration)


def choose_backbone(folder: WorkDir, settings: ExtractSettings, model: StoredModel | None) -> BackboneFiles:
    """What is not asked for is as the model has it, or else as the folder's last features do."""
    latest = folder.latest("features")
    usual = model.description.backbone if model else folder.backbone(latest) if latest else None
    if usual and not (settings.backbone or settings.size or settings.grid):
        return fetch_pinned_backbone(usual)
    if usual and not settings.backbone:
        backbone = fetch_backbone(usual.name, settings.size or usual.preprocessing.size, settings.grid or usual.grid)
    else:
        backbone = fetch_backbone(settings.backbone or DEFAULT_BACKBONE, settings.size, settings.grid)
    if model and model.description.backbone.id != backbone.spec.id:
        raise InputError(
            f"The model {settings.model} reads grids of {model.description.backbone.describe()}, "
            f"not of {backbone.spec.describe()}. Leave out `backbone`, `size` and `grid`."
        )
    if settings.size or settings.grid:
        from ray_caption.models.backbone import Backbone

        Backbone(backbone)  # It refuses a size or a grid that it cannot give, and here that is before Ray starts.
    return backbone
