"""A model's reply becomes a caption or an error row."""

from dataclasses import replace
from typing import NamedTuple

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.schema import MisfitError, ReplySchema
from ray_caption.captioners.spec import Caption
from ray_caption.progress import log
from ray_caption.sources.urls import safe_message
from ray_caption.storage.tables import ErrorKind
from ray_caption.text import replies

_CAPTION_FIELDS = ("caption", "alt_text", "alt", "description")


class Reply(NamedTuple):
    """A model's answer for one image: a caption, or else an error and its kind."""

    caption: Caption | None
    error: str | None = None
    error_kind: ErrorKind | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    misfit: str | None = None
    """How it broke the schema. Such a reply is asked for once more."""
    advice: str | None = None
    """Set if it shows a setting that may waste every row."""


class ReplyReader:
    """Reads the replies of one recipe."""

    def __init__(self, recipe: PromptedRecipe) -> None:
        self._recipe, self._has_warned = recipe, False
        self.schema = ReplySchema(recipe.reply_schema) if recipe.reply_schema else None

    def __call__(self, text: str, was_cut: bool = False) -> Reply:
        said = replies.without_thinking(text, was_cut)
        answer = replies.bare_answer(said)
        if replies.is_refusal(answer):
            return _refused(answer)
        if self.schema:
            return self._from_fields(self.schema, said, was_cut)
        if replies.looks_like_json(answer):
            return self._from_unasked_json(answer)
        whole = replies.whole_sentences(answer) if was_cut else answer
        if any(map(str.isalnum, whole)):
            return Reply(Caption(whole if self._recipe.prompt else replies.plain_sentence(whole)))
        if was_cut:
            place = "within its first sentence" if answer or not replies.has_thinking(text) else "while it was thinking"
            return _wasted(
                f"The model's reply was cut at {self._recipe.max_tokens} tokens, {place}. Raise `max_tokens`."
            )
        return Reply(
            None, f"The model's reply {'had no caption' if text.strip() else 'was empty'}.", ErrorKind.NO_CAPTION
        )

    def _from_fields(self, schema: ReplySchema, said: str, was_cut: bool) -> Reply:
        fields = replies.json_object(said)
        if fields is None and was_cut:
            cut = f"The model's JSON was cut at {self._recipe.max_tokens} tokens. Raise `max_tokens`."
            return _wasted(cut)._replace(misfit="it was too long")
        try:
            caption = schema.caption_from(fields)
        except MisfitError as error:
            misfit = safe_message(str(error))
            return _wasted(f"The model's reply does not fit the schema: {misfit}.")._replace(misfit=misfit)
        if replies.is_refusal(caption.text):
            return _refused(caption.text)
        return Reply(caption if self._recipe.prompt else replace(caption, text=replies.without_lead_in(caption.text)))

    def _from_unasked_json(self, answer: str) -> Reply:
        """Without a schema there are no columns for its other fields."""
        fields = {name.lower(): value for name, value in (replies.json_object(answer) or {}).items()}
        text = next((fields[name].strip() for name in _CAPTION_FIELDS if isinstance(fields.get(name), str)), "")
        advice = "The model answers in JSON. To store its fields as columns, describe them in `schema`."
        if not text:
            return _wasted(advice)
        if replies.is_refusal(text):
            return _refused(text)
        if not self._recipe.prompt:
            return Reply(Caption(replies.plain_sentence(text)))
        if len(fields) > 1 and not self._has_warned:
            self._has_warned = True
            log.warning("%s", advice)
        return Reply(Caption(text), advice=advice if len(fields) > 1 else None)


def _refused(answer: str) -> Reply:
    return Reply(None, f"The model refused: {safe_message(answer)}", ErrorKind.REFUSED)


def _wasted(error: str) -> Reply:
    return Reply(None, error, ErrorKind.NO_CAPTION, advice=error)
