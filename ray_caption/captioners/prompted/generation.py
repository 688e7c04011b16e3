"""Batched generation with `transformers`."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted.base import Reply, reply_from_text
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.models.devices import float_type
from ray_caption.progress import log
from ray_caption.storage.tables import ErrorKind

_FIRST_WORD = "A"
"""The answer to the default prompt is begun with it. A small model then writes a caption, and not a description."""
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class Generator:
    """An image-text-to-text model on one device. It decodes greedily, so that no caption is left to chance."""

    def __init__(self, folder: str, recipe: PromptedRecipe, device: DeviceConfig) -> None:
        torch.set_num_threads(device.threads)
        self._recipe, self._answer_start = recipe, "" if recipe.prompt else _FIRST_WORD
        self._most_images = 2**16
        dtype = float_type(device.precision, torch.device(device.device))
        self.processor, model = _load(folder, recipe.name, dtype)
        self.model = model.to(device.device).eval()
        self.processor.tokenizer.padding_side = "left"  # Each row's answer then starts at the same place.
        if not recipe.tiles:
            _use_one_tile(self.processor.image_processor)
        added = [token for token in self.processor.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._control_tokens = re.compile("|".join(map(re.escape, added)) or "(?!)")
        ends = self.model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), self.processor.tokenizer.eos_token_id}
        self._end_tokens.discard(None)

    def __call__(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> Iterator[Reply]:
        """The batch halves until it fits the GPU's memory, and stays that size."""
        done = 0
        while done < len(jpegs):
            size = min(self._most_images, len(jpegs) - done)
            try:
                yield from self._answer_or_refuse(jpegs[done : done + size], prompts[done : done + size])
                done += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise RayCaptionError("The GPU has no room for even one image. Use fewer `workers`.") from None
                self._most_images = size // 2
                log.warning("The GPU ran out of memory, so the batch size is now %d", self._most_images)

    def chat(self, prompt: str) -> str:
        """The model's own template around a prompt. A space breaks up any `<image>` or the like in the prompt."""
        text = self._control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", prompt)
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        if not self._answer_start:
            return self.processor.apply_chat_template(messages, add_generation_prompt=True)
        messages.append({"role": "assistant", "content": [{"type": "text", "text": self._answer_start}]})
        return self.processor.apply_chat_template(messages, continue_final_message=True)

    def _answer_or_refuse(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        """A processor refuses a whole batch for one image, such as a very thin strip. Each is then tried alone."""
        try:
            inputs = self._encode(jpegs, prompts)
        except ValueError as error:
            if len(jpegs) == 1:
                return [Reply(None, f"The model's processor refused it: {error}", ErrorKind.REFUSED)]
            return [self._answer_or_refuse([jpeg], [prompt])[0] for jpeg, prompt in zip(jpegs, prompts, strict=True)]
        return self._generate(inputs)

    def _encode(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> Any:
        chats, start = list(map(self.chat, prompts)), self.processor.tokenizer.bos_token
        return self.processor(
            text=chats,
            images=[[Image.open(io.BytesIO(jpeg))] for jpeg in jpegs],
            padding=True,
            add_special_tokens=not (start and chats[0].startswith(start)),
            return_tensors="pt",
        )

    @torch.inference_mode()
    def _generate(self, inputs: Any) -> list[Reply]:
        outputs = self.model.generate(
            **inputs.to(self.model.device, self.model.dtype),
            max_new_tokens=self._recipe.max_tokens,
            do_sample=False,
            eos_token_id=list(self._end_tokens),
        )
        is_whole_chat = not self.model.config.is_encoder_decoder
        answers = outputs[:, inputs["input_ids"].shape[1] :] if is_whole_chat else outputs[:, 1:]
        replies = []
        for tokens, asked in zip(answers.tolist(), inputs["attention_mask"].sum(dim=1).tolist(), strict=True):
            length = next((at for at, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
            text = self._decode(tokens[:length])
            reply = reply_from_text(text, length == len(tokens), self._recipe)
            replies.append(reply._replace(input_tokens=asked, output_tokens=length))
        return replies

    def _decode(self, tokens: list[int]) -> str:
        """Together with the answer's start, as some tokenizers drop the space before a first word."""
        tokenizer = self.processor.tokenizer
        start = tokenizer.encode(self._answer_start, add_special_tokens=False) if tokens else []
        return tokenizer.decode(start + tokens, skip_special_tokens=True)


def _load(folder: str, name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True
        )
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"{name} cannot be loaded. It must be an image-text-to-text model with safetensors weights, and need "
            f"no code of its own. transformers says: {' '.join(str(error).split())[:300]}"
        ) from None
    if not getattr(processor, "chat_template", None):
        raise InputError(f"{name} has no chat template, so it takes no prompt. Wrap it as python:MODULE:NAME.")
    return processor, model


def _use_one_tile(image_processor: Any) -> None:
    """By default SmolVLM cuts a photo into 13 tiles, and each costs as much as the whole."""
    for switch in _TILING_SWITCHES:
        if hasattr(image_processor, switch):
            setattr(image_processor, switch, False)
    tile = getattr(image_processor, "max_image_size", None)
    if isinstance(tile, dict):  # It would enlarge the photo for the tiles, and then shrink it again.
        image_processor.size = type(image_processor.size)(**tile)
