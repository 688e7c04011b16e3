"""What the captioners that take a prompt share: JPEGs and prompts go in, and replies come out."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.batch.devices import DeviceConfig, choose_precision
from ray_caption.batch.first_captions import prompt_values
from ray_caption.batch.predictor import INPUT_TOKENS, OUTPUT_TOKENS, Predictor
from ray_caption.captioners.prompted.reply import Reply
from ray_caption.captioners.prompted.schema import ReplySchema
from ray_caption.captioners.spec import CaptionerSpec, row_from_caption
from ray_caption.config.settings import PromptSettings
from ray_caption.images.formats import BoundedJpeg
from ray_caption.text.prompts import DEFAULT_PROMPT, check_prompt, fill_prompt

UNRECORDED = ""
"""The pinned revision of an output that has none. What made its rows is unknown, so no change can be seen."""
_COLUMNS = pa.schema(
    [
        ("caption", pa.string()),
        ("score", pa.float32()),
        ("topics", pa.list_(pa.string())),
        ("alternatives", pa.list_(pa.string())),
        ("confidence", pa.float32()),
        ("error", pa.string()),
        ("error_kind", pa.string()),
        (INPUT_TOKENS, pa.int64()),
        (OUTPUT_TOKENS, pa.int64()),
    ]
)


Answerer = Callable[[Sequence[bytes], Sequence[str]], Iterable[Reply]]
"""Takes JPEGs and their prompts."""


@dataclass(frozen=True)
class PromptedCaptioner(CaptionerSpec):
    """The base of the three kinds. Each adds `answerer`."""

    recipe: PromptedRecipe
    settings: PromptSettings
    precision: str

    @classmethod
    def full_name(cls, name: str) -> str:
        """The spelling that means the same from any working directory."""
        return name

    @classmethod
    def find_revision(cls, name: str, pinned: str | None) -> str | None:
        """What tells this model from a later one of the same name. Raises InputError if there is no such model."""
        return None

    @abstractmethod
    def answerer(self, device: DeviceConfig) -> Answerer:
        """Load the model. This runs in the actor."""

    @property
    def id(self) -> str:
        return self.recipe.id

    @property
    def columns(self) -> Sequence[pa.Field]:
        return ReplySchema(self.recipe.reply_schema).columns if self.recipe.reply_schema else []

    @property
    def inputs(self) -> BoundedJpeg:
        return BoundedJpeg(self.recipe.image_size)

    def precision_on(self, device: str) -> str:
        return choose_precision(self.precision, device, calibrated=False)

    def check_input(self, columns: Sequence[str], uris: Iterable[str]) -> None:
        check_prompt(self.recipe.prompt or DEFAULT_PROMPT, columns)

    def texts(self, rows: Sequence[Mapping[str, object]]) -> list[str]:
        return [fill_prompt(self.recipe.prompt or DEFAULT_PROMPT, prompt_values(row)) for row in rows]

    def build(self, device: DeviceConfig) -> Predictor:
        answer, schema = self.answerer(device), pa.schema([*_COLUMNS, *self.columns])
        if self.recipe.reply_schema:
            answer = _asking_twice(answer, ReplySchema(self.recipe.reply_schema))

        def predict(jpegs: Any, prompts: Sequence[str]) -> dict[str, pa.Array]:
            rows = [_row(reply) for reply in answer(jpegs, prompts)] if jpegs else []
            table = pa.Table.from_pylist(rows, schema)
            return {name: table[name].combine_chunks() for name in schema.names}

        return predict


def _asking_twice(answer: Answerer, schema: ReplySchema) -> Answerer:
    """A reply that does not fit is asked for once more. The prompt says why, or it would only be repeated."""

    def ask(jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        replies = list(answer(jpegs, list(map(schema.asking, prompts))))
        unfit = [place for place, reply in enumerate(replies) if reply.misfit]
        again = [schema.asking(prompts[place], replies[place].misfit) for place in unfit]
        for place, second in zip(unfit, answer([jpegs[place] for place in unfit], again) if unfit else [], strict=True):
            first = replies[place]
            replies[place] = second._replace(
                input_tokens=first.input_tokens + second.input_tokens,
                output_tokens=first.output_tokens + second.output_tokens,
            )
        return replies

    return ask


def _row(reply: Reply) -> dict[str, object]:
    row: dict[str, object] = {INPUT_TOKENS: reply.input_tokens, OUTPUT_TOKENS: reply.output_tokens}
    if reply.caption is None:
        return row | {"error": _storable(reply.error or ""), "error_kind": reply.error_kind}
    return row | row_from_caption(reply.caption) | {"caption": _storable(reply.caption.text)}


def _storable(text: str) -> str:
    """JSON can spell half of a character, and Parquet cannot hold one."""
    return text.encode(errors="replace").decode()
