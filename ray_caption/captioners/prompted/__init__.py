"""The captioners that take a prompt: `hf:`, `openai:` and `python:`. None of them imports torch in the driver."""

from typing import Any

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.base import UNRECORDED, PromptedCaptioner
from ray_caption.captioners.prompted.hub import HubCaptioner
from ray_caption.captioners.prompted.own import OwnCaptioner
from ray_caption.captioners.prompted.schema import read_schema
from ray_caption.captioners.prompted.server import ServerCaptioner
from ray_caption.config.settings import PromptSettings

_KINDS: dict[str, type[PromptedCaptioner]] = {"hf": HubCaptioner, "openai": ServerCaptioner, "python": OwnCaptioner}
GENERATION_SETTINGS = ("prompt", "max_tokens", "image_size", "tiles", "reply_schema", "request_options")
"""Those that change a caption. An output keeps them."""
_TOKENS_FOR_JSON = 512


def is_prompted(name: str) -> bool:
    kind, colon, _ = name.partition(":")
    return bool(colon) and kind in _KINDS


def load_prompted(
    name: str, settings: PromptSettings, precision: str, earlier: PromptedRecipe | None = None, pin: bool = True
) -> PromptedCaptioner:
    """A setting that is not given is as `earlier` has it. With `pin`, so is the revision of the same model."""
    kind = _KINDS[name.partition(":")[0]]
    generation = _generation(settings, earlier)
    if kind is not ServerCaptioner:
        generation["request_options"] = {}
    name = kind.full_name(name)
    pinned = (earlier.revision or UNRECORDED) if earlier and pin and earlier.name == name else None
    recipe = PromptedRecipe(name=name, revision=kind.find_revision(name, pinned), **generation)
    return kind(recipe, settings, precision)


def _generation(settings: PromptSettings, earlier: PromptedRecipe | None) -> dict[str, Any]:
    given = settings.given()
    if "schema" in given:
        given["reply_schema"] = settings.schema and read_schema(settings.schema)
    generation: dict[str, Any] = {
        key: given.get(key, getattr(earlier or settings, key, None)) for key in GENERATION_SETTINGS
    }
    if generation["reply_schema"] and "max_tokens" not in given and not (earlier and earlier.reply_schema):
        generation["max_tokens"] = max(generation["max_tokens"], _TOKENS_FOR_JSON)
    return generation
