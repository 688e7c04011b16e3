"""How each family of `transformers` models is asked for a caption. Most have a chat template, and three do not."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.errors import InputError

_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_FIRST_WORD = "A"
"""The answer to the default prompt is begun with it. A small model then writes a caption, and not a description."""


class Dialect:
    """A model's processor, and the way from images and prompts to the tokens of its answers."""

    answer_start = ""
    padding_side = "left"
    """Each row's answer then starts at the same place."""

    def __init__(self, processor: Any, recipe: PromptedRecipe) -> None:
        self._processor, self._recipe, self.tokenizer = processor, recipe, processor.tokenizer
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._image_options = {} if recipe.tiles else _use_one_tile(processor.image_processor)
        added = [token for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._control_tokens = re.compile("|".join(map(re.escape, added)) or "(?!)")

    def encode(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> Any:
        """A space breaks up any `<image>` or the like in a prompt."""
        plain = [self._control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", each) for each in prompts]
        images: list[Image.Image] = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
        return self._processor(**self._arguments(images, plain), **self._image_options, return_tensors="pt")

    def end_tokens(self, model: Any) -> set[int]:
        ends = model.generation_config.eos_token_id
        return {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}

    def generate(self, model: Any, inputs: Any, **options: Any) -> torch.Tensor:
        """The tokens of the answers alone."""
        inputs.pop("labels", None)  # PaliGemma's processor adds them for training.
        ends, pad = sorted(self.end_tokens(model)), self.tokenizer.pad_token_id
        outputs = model.generate(**inputs, **options, eos_token_id=ends, pad_token_id=pad)
        return outputs[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]

    def _arguments(self, images: list[Image.Image], prompts: list[str]) -> dict[str, Any]:
        return {"images": images, "text": prompts, "padding": True, "padding_side": self.padding_side}


class _Chat(Dialect):
    def __init__(self, processor: Any, recipe: PromptedRecipe) -> None:
        super().__init__(processor, recipe)
        self.answer_start = "" if recipe.prompt or recipe.reply_schema else _FIRST_WORD
        processor.chat_template = processor.chat_template or self.tokenizer.chat_template
        # JoyCaption's template takes a message as one string, and puts in the image itself.
        # Given a list of parts, such a template fails, or prints the list.
        self._takes_parts, chat = True, ""
        with suppress(TemplateError, TypeError, ValueError):
            chat = self._chat("Marker")
        self._takes_parts = "Marker" in chat and "'Marker'" not in chat

    def _arguments(self, images: list[Image.Image], prompts: list[str]) -> dict[str, Any]:
        chats, start = list(map(self._chat, prompts)), self.tokenizer.bos_token
        return super()._arguments(images, chats) | {
            "images": [[image] for image in images],
            "add_special_tokens": not (start and chats[0].startswith(start)),
        }

    def _chat(self, prompt: str) -> str:
        """A caption needs no thinking, which would use up `max_tokens`. So it is switched off, or closed at once."""
        messages = [self._message("user", prompt, {"type": "image"})]
        if self.answer_start:
            messages.append(self._message("assistant", self.answer_start))
        ending = "continue_final_message" if self.answer_start else "add_generation_prompt"
        switch = {"enable_thinking": False} if "enable_thinking" in str(self._processor.chat_template) else {}
        chat = self._processor.apply_chat_template(messages, **{ending: True}, **switch)
        if not self._takes_parts and self._processor.image_token not in chat:
            raise ValueError("its chat template has no place for an image")
        return f"{chat}\n</think>\n\n" if chat.rstrip().endswith("<think>") else chat

    def _message(self, role: str, text: str, *before: dict[str, str]) -> dict[str, Any]:
        return {"role": role, "content": [*before, {"type": "text", "text": text}] if self._takes_parts else text}


class _Florence(Dialect):
    padding_side = "right"  # Its encoder counts positions from the left.

    def _arguments(self, images: list[Image.Image], prompts: list[str]) -> dict[str, Any]:
        return super()._arguments(images, prompts if self._recipe.prompt else ["<CAPTION>"] * len(images))


class _PaliGemma(Dialect):
    def _arguments(self, images: list[Image.Image], prompts: list[str]) -> dict[str, Any]:
        tasks = prompts if self._recipe.prompt else ["caption en"] * len(images)
        return super()._arguments(images, [self._processor.image_token + task for task in tasks])


class _Blip(Dialect):
    def _arguments(self, images: list[Image.Image], prompts: list[str]) -> dict[str, Any]:
        return {"images": images}

    def end_tokens(self, model: Any) -> set[int]:
        return {model.config.text_config.sep_token_id}

    def generate(self, model: Any, inputs: Any, **options: Any) -> torch.Tensor:
        return model.generate(**inputs, **options)[:, 1:]


_WITHOUT_TEMPLATE: dict[str, type[Dialect]] = {"florence2": _Florence, "paligemma": _PaliGemma, "blip": _Blip}


def dialect_for(config: Any, processor: Any, recipe: PromptedRecipe) -> Dialect:
    """Raises InputError if the model cannot do what the recipe asks."""
    if getattr(processor, "chat_template", None) or getattr(processor.tokenizer, "chat_template", None):
        return _Chat(processor, recipe)
    kind = _WITHOUT_TEMPLATE.get(config.model_type)
    if kind is None or "BlipForQuestionAnswering" in (config.architectures or []):
        raise InputError(
            f"{recipe.name} has no chat template, and is no captioner of Florence-2's, BLIP's or PaliGemma's kind. "
            "Use its instruction-tuned version, or wrap it as python:MODULE:NAME."
        )
    if recipe.reply_schema or (recipe.prompt and kind is _Blip):
        setting = "schema" if recipe.reply_schema else "prompt"
        raise InputError(f"{recipe.name} follows no instructions. Leave out `{setting}`, or use a chat model.")
    return kind(processor, recipe)


def _use_one_tile(image_processor: Any) -> dict[str, Any]:
    """SmolVLM and InternVL cut a photo into 13 tiles, and each costs as much as the whole.

    Returns the arguments that stop this. InternVL's processor would override its image processor's own setting.
    """
    options: dict[str, Any] = {switch: False for switch in _TILING_SWITCHES if hasattr(image_processor, switch)}
    tile = getattr(image_processor, "max_image_size", None)
    if isinstance(tile, dict):  # It would enlarge the photo for the tiles, and then shrink it again.
        image_processor.size = type(image_processor.size)(**tile)
    return options
