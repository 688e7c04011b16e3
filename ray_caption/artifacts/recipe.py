"""How an output's captions are made: the content of its `_captions.json`."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from ray_caption.artifacts import migrations
from ray_caption.artifacts.stored_settings import StoredDecoding
from ray_caption.config.settings import DEFAULT_MIN_CONFIDENCE
from ray_caption.progress import log
from ray_caption.storage.documents import Document, fingerprint
from ray_caption.text.prompts import prompt_columns

RECIPE_FILE = "_captions.json"
EmbeddingKind = Literal["joint", "grid_mean"]
"""SigLIP's pooled vector, which lies in one space with its vectors of texts, or the mean of the decoder's grid."""


class PromptedRecipe(BaseModel):
    """All that decides the captions of an hf:, openai: or python: model. It has neither a server nor a key."""

    name: str
    revision: str | None
    """The hub's commit, a hash of the model's folder, or the `version` of a user's own captioner."""
    prompt: str | None
    max_tokens: int
    image_size: int
    tiles: bool
    reply_schema: dict[str, Any] | None = None
    request_options: dict[str, Any] = {}

    @property
    def id(self) -> str:
        # The same weights in another folder are the same model.
        name = "hf:" if self.name.startswith("hf:") else self.name
        optional = [self.reply_schema, self.request_options] if self.reply_schema or self.request_options else []
        return fingerprint(name, self.revision, self.prompt, self.max_tokens, self.image_size, self.tiles, *optional)


class ModelChoice(BaseModel):
    """A model, or an ensemble, as an output records it."""

    models: list[str]
    """The id of the model, or of each in an ensemble. Copies of trained ones are kept in the output."""
    names: list[str]
    """The models as they were named; empty for the starter model."""
    prompted: PromptedRecipe | None = None

    @property
    def model_id(self) -> str:
        return ensemble_id(self.models)

    @property
    def prompt_columns(self) -> list[str]:
        """The list's columns whose values go into the prompt."""
        return prompt_columns(self.prompted.prompt or "") if self.prompted else []

    def describe_names(self) -> str:
        return ", ".join(self.names) or "the starter"

    def describe_model(self) -> str:
        return f"{self.model_id} ({self.describe_names()})"


class OwnNames(BaseModel):
    """The user's own names, which an output's keywords and captions may have."""

    file: str
    only: bool
    fingerprint: str
    """Of the names in that file."""

    def describe(self) -> str:
        return f"{self.fingerprint}{' and no others' if self.only else ''}"


class Recipe(ModelChoice, Document):
    """How an output's captions are made. A later run goes on in the same way, or is refused."""

    MIGRATIONS = migrations.RECIPE

    topics: str | None = None
    """The table that topics are taken from, in place of the models' extractors."""
    upper_bound: bool = False
    decoding: StoredDecoding
    stale_before: str = ""
    """Rows from runs before this one were made by an earlier recipe, and are due to be replaced."""
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    input_root: str | None = None
    """The folder that holds all the folders named as input so far. None if that is not known."""
    fallback: ModelChoice | None = None
    """The model that redoes the rows below `min_confidence`."""
    max_fallback_share: float = 1
    embeddings: bool = False
    embedding_kind: EmbeddingKind = "grid_mean"
    """It changes only when all rows are to be replaced, so that an output's vectors can be compared."""
    has_earlier_uris: bool = False
    """Whether rows may have URLs as an earlier release spelled them. `url_migration` brings those up to date."""
    own_names: OwnNames | None = None

    @property
    def embedding(self) -> EmbeddingKind | None:
        return self.embedding_kind if self.embeddings else None

    @property
    def choices(self) -> list[ModelChoice]:
        return [self, self.fallback] if self.fallback else [self]


def ensemble_id(model_ids: Sequence[str]) -> str:
    return model_ids[0] if len(model_ids) == 1 else fingerprint(sorted(model_ids))


def warn_of_upper_bound(recipe: Recipe) -> None:
    if recipe.upper_bound:
        log.warning("these captions were made with ground-truth topics, so their scores are an upper bound")
