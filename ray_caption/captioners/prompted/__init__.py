"""The captioners that take a prompt: `hf:`, `openai:` and `python:`. None of them imports torch in the driver."""

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.base import UNRECORDED, PromptedCaptioner
from ray_caption.captioners.prompted.hub import HubCaptioner
from ray_caption.captioners.prompted.own import OwnCaptioner
from ray_caption.captioners.prompted.server import ServerCaptioner
from ray_caption.config.settings import PromptSettings

_KINDS: dict[str, type[PromptedCaptioner]] = {"hf": HubCaptioner, "openai": ServerCaptioner, "python": OwnCaptioner}
GENERATION_SETTINGS = ("prompt", "max_tokens", "image_size", "tiles")
"""Those that change a caption. An output keeps them."""


def is_prompted(name: str) -> bool:
    kind, colon, _ = name.partition(":")
    return bool(colon) and kind in _KINDS


def load_prompted(
    name: str, settings: PromptSettings, precision: str, earlier: PromptedRecipe | None = None, pin: bool = True
) -> PromptedCaptioner:
    """A setting that is not given is as `earlier` has it. With `pin`, so is the revision of the same model."""
    given = settings.given()
    defaults = earlier or settings
    generation = {key: given.get(key, getattr(defaults, key)) for key in GENERATION_SETTINGS}
    kind = _KINDS[name.partition(":")[0]]
    name = kind.full_name(name)
    pinned = (earlier.revision or UNRECORDED) if earlier and pin and earlier.name == name else None
    recipe = PromptedRecipe(name=name, revision=kind.find_revision(name, pinned), **generation)
    return kind(recipe, settings, precision)
