"""Which models, topics and decoding settings a run of `caption` uses, given what its output already holds."""

from typing import Any, NamedTuple

from ray_caption.artifacts.caption_output import model_copy_folder
from ray_caption.artifacts.recipe import RECIPE_FILE, ModelChoice, Recipe
from ray_caption.artifacts.workdir import TopicSet
from ray_caption.captioners.choice import Chosen, check_settings_apply, choose_models, choose_own_names
from ray_caption.captioners.prompted import GENERATION_SETTINGS, is_prompted
from ray_caption.captioners.trained import check_decoding
from ray_caption.config.parsing import differences
from ray_caption.config.settings import CaptionSettings, DecodingSettings
from ray_caption.errors import InputError
from ray_caption.storage import files

_FREE_TO_CHANGE = ("min_confidence", "max_fallback_share")


class Models(NamedTuple):
    first: Chosen
    fallback: Chosen | None
    """None also when the output has one, and this run is not to use it."""


def stored_recipe(folder: str) -> Recipe:
    recipe = Recipe.find(files.join(folder, RECIPE_FILE))
    if recipe is None:
        raise InputError(f"{folder} holds rows but no {RECIPE_FILE}, so what made them is unknown. Use another folder.")
    return recipe


def choose_recipe(
    folder: str, settings: CaptionSettings, stored: Recipe | None, run_id: str, has_rows: bool
) -> tuple[Recipe, Models]:
    """What is not asked for stays as the output has it."""
    asked = settings.given()
    decoding = stored.decoding if stored else DecodingSettings()
    decoding = decoding.model_copy(update={key: asked[key] for key in DecodingSettings.model_fields if key in asked})
    check_decoding(decoding)
    topics = files.resolve(settings.topics) if settings.topics else None
    if stored and not settings.model:
        topics = topics or stored.topics
    limits = {key: asked.get(key, getattr(stored or settings, key)) for key in _FREE_TO_CHANGE}

    keeps_models = not settings.upgrade and (has_rows or not settings.model)
    first = choose_models(settings.model, settings, topics, stored, folder if keeps_models else None)
    stored_fallback = stored.fallback if stored and (has_rows or not settings.model) else None
    fallback = None
    if settings.fallback or (stored_fallback and limits["max_fallback_share"]):
        fallback = _choose_fallback(folder, settings, first, stored_fallback)
    check_settings_apply(settings, [first, fallback] if fallback else [first])
    embeddings = asked.get("embeddings", bool(stored and stored.embeddings))
    if embeddings and first.prompted:
        raise InputError(f"{first.names[0]} gives no embeddings. Use a trained model, or `embeddings=False`.")

    topic_set = TopicSet.find(files.join(topics, "_topics.json")) if topics and files.is_folder(topics) else None
    extractors = [model.description.extractor for model in first.trained] + ([topic_set.extractor] if topic_set else [])
    reads_text = first.trained and first.trained[0].description.backbone.has_text_encoder
    recipe = Recipe(
        **dict(first.record),
        topics=topics,
        upper_bound=any(extractor.upper_bound for extractor in extractors),
        decoding=decoding,
        embeddings=embeddings,
        embedding_kind="joint" if reads_text else "grid_mean",
        own_names=choose_own_names(settings, stored.own_names if stored and not settings.model else None),
        fallback=fallback.record if fallback else stored_fallback,
        **limits,
    )
    if stored and has_rows:  # An output without rows has nothing to mix with.
        recipe = _follow_on(folder, stored, recipe, run_id if settings.upgrade else None)
    return recipe, Models(first, fallback)


def save_recipe(folder: str, recipe: Recipe, models: Models) -> None:
    """With a copy of each trained model, so that a later run can go on with these very weights."""
    for model in (model for chosen in models if chosen for model in chosen.trained):
        model.save(model_copy_folder(folder, model.id))
    recipe.save(files.join(folder, RECIPE_FILE))


def _choose_fallback(folder: str, settings: CaptionSettings, first: Chosen, stored: ModelChoice | None) -> Chosen:
    name = first.record.describe_names()
    if not (name.startswith("python:") or any(model.confidence for model in first.trained)):
        advice = "Put it in `fallback`" if is_prompted(name) else "Use a model that was trained with validation images"
        raise InputError(f"A fallback redoes the captions of low confidence, and {name} gives none. {advice}.")
    asked = [settings.fallback] if settings.fallback else []
    chosen = choose_models(asked, settings.for_fallback(), None, stored, None if settings.upgrade else folder)
    if chosen.record.model_id == first.record.model_id:
        raise InputError(f"{name} cannot be its own fallback. Name another model.")
    return chosen


def _follow_on(folder: str, stored: Recipe, wanted: Recipe, upgrade_from: str | None) -> Recipe:
    """A fallback may be added at any time. Any other change would mix two kinds of rows, and needs an upgrade."""
    changed = _changes(stored, wanted) or differences(_how_decoded(stored), _how_decoded(wanted))
    changed_fallback = stored.fallback and wanted.fallback and _changes(stored.fallback, wanted.fallback)
    if (changed or changed_fallback) and not upgrade_from:
        raise InputError(
            f"{folder} holds captions made with {changed or f'the fallback {changed_fallback}'}. "
            "Use another folder, `upgrade=True` to replace them row by row, or `overwrite=True` to delete them."
        )
    if changed:
        return wanted.model_copy(update={"stale_before": upgrade_from})
    return stored.model_copy(update={key: getattr(wanted, key) for key in (*_FREE_TO_CHANGE, "fallback", "own_names")})


def _changes(stored: ModelChoice, wanted: ModelChoice) -> str:
    if stored.model_id == wanted.model_id:
        return ""
    if stored.prompted and wanted.prompted and stored.names == wanted.names:
        keys = ("revision", *GENERATION_SETTINGS)
        return differences(*({key: repr(getattr(each.prompted, key)) for key in keys} for each in (stored, wanted)))
    return differences({"model": stored.describe_model()}, {"model": wanted.describe_model()})


def _how_decoded(recipe: Recipe) -> dict[str, Any]:
    return {
        "topics": recipe.topics or "from the model",
        "own_names": recipe.own_names.describe() if recipe.own_names else "none",
        "embeddings": recipe.embeddings,
        **recipe.decoding.model_dump(),
    }
