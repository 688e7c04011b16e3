"""From models' names to a captioner, of whichever kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_caption.artifacts.caption_output import model_copy_folder
from ray_caption.artifacts.model_folder import STARTER_MODEL, StoredModel, bundled_models, load_model
from ray_caption.artifacts.recipe import EmbeddingKind, ModelChoice, OwnNames
from ray_caption.captioners.own_names import read_names
from ray_caption.captioners.prompted import is_prompted, load_prompted
from ray_caption.captioners.prompted.base import PromptedCaptioner
from ray_caption.captioners.spec import CaptionerSpec
from ray_caption.captioners.trained import TrainedCaptioner, check_calibrated, check_models
from ray_caption.config.settings import CaptionSettings, DecodingSettings, NameSettings, PromptSettings
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint


@dataclass(frozen=True)
class Chosen:
    """Either trained models or a prompted one. No backbone has been fetched yet."""

    names: list[str]
    trained: list[StoredModel] = field(default_factory=list)
    prompted: PromptedCaptioner | None = None

    @property
    def record(self) -> ModelChoice:
        if self.prompted:
            recipe = self.prompted.recipe
            return ModelChoice(models=[recipe.id], names=[recipe.name], prompted=recipe)
        return ModelChoice(models=[model.id for model in self.trained], names=self.names)

    def captioner(
        self,
        decoding: DecodingSettings,
        precision: str,
        topics: str | None,
        embedding: EmbeddingKind | None = None,
        own_names: OwnNames | None = None,
    ) -> CaptionerSpec:
        return self.prompted or TrainedCaptioner.load(self.trained, decoding, precision, topics, embedding, own_names)


def choose_models(
    asked: Sequence[str],
    settings: CaptionSettings,
    topics: str | None,
    stored: ModelChoice | None = None,
    kept_in: str | None = None,
) -> Chosen:
    """The models asked for, else those `stored`, else the starter.

    With `kept_in`, that output goes on with its own copy or revision of them.
    """
    names = [name if name in bundled_models() or is_prompted(name) else files.resolve(name) for name in asked]
    names = names or (stored.names if stored else [])
    if not any(map(is_prompted, names)):
        models = _load_trained(names or [STARTER_MODEL], bool(asked), stored, kept_in)
        check_models(models, names or [STARTER_MODEL], topics)
        check_calibrated(models, settings.precision)
        return Chosen(names, models)
    if len(names) > 1:
        raise InputError("Only models that `train` made can decode together. For a second opinion, use `fallback`.")
    if names[0].startswith("python:") and not asked:
        raise InputError(f"The output was made with {names[0]}. Name it again, as an output alone never runs code.")
    if settings.precision == "int8":
        raise InputError(f"{names[0]} cannot run in int8. Leave out `precision`.")
    earlier = stored.prompted if stored else None
    return Chosen(names, prompted=load_prompted(names[0], settings, settings.precision, earlier, pin=bool(kept_in)))


def choose_own_names(settings: NameSettings, stored: OwnNames | None = None) -> OwnNames | None:
    """The names asked for, else those `stored`, as their file has them today."""
    file = settings.names or (stored.file if stored else None)
    if file is None:
        if settings.only_names:
            raise InputError("`only_names=True` needs a file of your own names in `names`.")
        return None
    only = settings.given().get("only_names", bool(stored and stored.only))
    return OwnNames(file=files.resolve(file), only=only, fingerprint=fingerprint(sorted(read_names(file))))


def check_settings_apply(settings: CaptionSettings, chosen: Sequence[Chosen]) -> None:
    """A setting that no model would read is a mistake."""
    unread: set[str] = set()
    if not any(each.trained for each in chosen):
        unread |= {*DecodingSettings.model_fields, *NameSettings.model_fields, "topics"}
    if not any(each.prompted for each in chosen):
        unread |= set(PromptSettings.model_fields)
    for key, value in settings.given().items():
        if key in unread and value != CaptionSettings.model_fields[key].default:
            kind = "hf:, openai: and python: models" if key in PromptSettings.model_fields else "trained models"
            raise InputError(f"`{key}` is for {kind}, so it has no effect here. Leave it out.")
    if settings.request_options and not any(name.startswith("openai:") for each in chosen for name in each.names):
        raise InputError("`request_options` is for openai: models, so it has no effect here. Leave it out.")


def _load_trained(names: list[str], named: bool, stored: ModelChoice | None, output: str | None) -> list[StoredModel]:
    """An output goes on with its own copies if no model is named, or if a bundled name now means other weights."""
    if stored is None or output is None:
        return list(map(load_model, names))
    # An output that was begun without a model records no name.
    began_with = dict(zip(stored.names or ([] if named else names), stored.models, strict=False))
    replaced = [name for name in names if name in began_with and _is_replaced(name, began_with[name])]
    for name in replaced:
        log.info(
            "This output goes on with its copy of an earlier %s. `upgrade=True` redoes its rows with today's.",
            name if stored.names else "starter",
        )
    if not named:
        return [load_model(model_copy_folder(output, model_id)) for model_id in stored.models]
    return [load_model(model_copy_folder(output, began_with[name]) if name in replaced else name) for name in names]


def _is_replaced(name: str, model_id: str) -> bool:
    return name in (STARTER_MODEL, *bundled_models()) and load_model(name).id != model_id
