"""Which models, topics and decoding settings a run of `caption` uses, given what its output already holds."""

from collections.abc import Sequence

from ray_caption.errors import InputError
from ray_caption.models.backbone_files import BackboneFiles, fetch_pinned_backbone
from ray_caption.models.folder import CALIBRATION_FILE, STARTER_MODEL, StoredModel, bundled_models, load_model
from ray_caption.settings import CaptionSettings, DecodingSettings, differences
from ray_caption.stages.output import Recipe, model_copy_folder
from ray_caption.stages.workdir import TopicSet
from ray_caption.storage import files


def choose_recipe(
    folder: str, chosen: CaptionSettings, stored: Recipe | None, run_id: str
) -> tuple[Recipe, list[StoredModel]]:
    """What is not asked for stays as the output has it."""
    asked = {key: value for key, value in chosen.given().items() if key in DecodingSettings.model_fields}
    decoding = DecodingSettings(**(stored.decoding.model_dump() if stored else {}) | asked)
    check_decoding(decoding)
    names = [name if name in bundled_models() else files.resolve(name) for name in chosen.model]
    names = names or (stored.names if stored else [])
    keeps_model = stored is not None and not chosen.model
    if stored and keeps_model and not chosen.upgrade:
        models = [load_model(model_copy_folder(folder, model_id)) for model_id in stored.models]
    else:
        models = [load_model(name) for name in names or [STARTER_MODEL]]
    topics = files.resolve(chosen.topics) if chosen.topics else stored.topics if stored and keeps_model else None
    check_models(models, names or [STARTER_MODEL], topics)

    topic_set = TopicSet.find(files.join(topics, "_topics.json")) if topics and files.is_folder(topics) else None
    extractors = [model.description.extractor for model in models] + ([topic_set.extractor] if topic_set else [])
    recipe = Recipe(
        models=[model.id for model in models],
        names=names,
        topics=topics,
        upper_bound=any(extractor.upper_bound for extractor in extractors),
        decoding=decoding,
    )
    if stored is None:
        return recipe, models
    before, now = (
        {"model": made.model_id, "topics": made.topics or "from the model", **made.decoding.model_dump()}
        for made in (stored, recipe)
    )
    if not (changed := differences(before, now)):
        return stored, models
    if not chosen.upgrade:
        raise InputError(
            f"{folder} holds captions made with {changed}. "
            "Use another folder, pass --upgrade to replace them row by row, or --overwrite to delete them."
        )
    return recipe.model_copy(update={"stale_before": run_id}), models


def check_models(models: Sequence[StoredModel], names: Sequence[str], topics: str | None) -> None:
    first = models[0].description
    for name, described in zip(names, (model.description for model in models), strict=True):
        if described.extractor.given and not topics:
            raise InputError(f"The model {name} was given its topics, so it has no extractor. Pass --topics FILE.")
        if described.vocabulary != first.vocabulary:
            raise InputError(
                f"{names[0]} and {name} have different vocabularies, so they cannot decode together. "
                "Train an ensemble's models in one work folder."
            )
        if described.backbone.preprocessing.decode_options(1) != first.backbone.preprocessing.decode_options(1):
            raise InputError(f"{names[0]} and {name} resize photos differently, so they cannot decode together.")


def check_decoding(decoding: DecodingSettings) -> None:
    if decoding.alternatives >= decoding.beam_size and not decoding.sample:
        raise InputError(
            f"{decoding.alternatives} alternatives need a beam size of {decoding.alternatives + 1} or more."
        )
    if decoding.min_words >= decoding.max_words > 1:
        raise InputError(f"min_words, {decoding.min_words}, must be below max_words, {decoding.max_words}.")


def check_precision_fits(models: Sequence[StoredModel], precision: str) -> bool:
    """Returns whether int8 is possible."""
    calibrated = all(model.calibration for model in models)
    if precision == "int8" and not calibrated:
        raise InputError(f"The model has no {CALIBRATION_FILE}, so it cannot run in int8. Leave out --precision.")
    return calibrated


def frozen_backbones(models: Sequence[StoredModel]) -> list[BackboneFiles]:
    """Models that share a backbone get the same object, which is then sent to the actors once."""
    specs = {model.description.backbone.id: model.description.backbone for model in models}
    fetched = {key: fetch_pinned_backbone(spec) for key, spec in specs.items()}
    return [fetched[model.description.backbone.id] for model in models]
