"""Batched generation with `transformers`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted.constrained import JsonGrammar
from ray_caption.captioners.prompted.dialects import Dialect, dialect_for
from ray_caption.captioners.prompted.reply import Reply, ReplyReader
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.images.decoding import blank_jpeg
from ray_caption.models.devices import float_type
from ray_caption.progress import log
from ray_caption.storage.tables import ErrorKind
from ray_caption.text.prompts import DEFAULT_PROMPT
from ray_caption.text.replies import is_thinking_tag


def load_dialect(folder: str, recipe: PromptedRecipe) -> Dialect:
    """All of a model but its weights, tried on a grey image. Raises InputError if it cannot work."""
    transformers.logging.disable_progress_bar()
    with _loading(recipe.name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ValueError(f"a {config.model_type} model does not write about images")
        if quantization := getattr(config, "quantization_config", None):
            AutoHfQuantizer.from_config(quantization).validate_environment(device_map=None, weights_only=True)
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        dialect = dialect_for(config, processor, recipe)
        dialect.encode([blank_jpeg()], [DEFAULT_PROMPT])
    return dialect


class Generator:
    """An image-text-to-text model on one device. It decodes greedily, so that no caption is left to chance."""

    def __init__(self, folder: str, dialect: Dialect, recipe: PromptedRecipe, device: DeviceConfig) -> None:
        torch.set_num_threads(device.threads)
        self._recipe, self._dialect, self._read = recipe, dialect, ReplyReader(recipe)
        self._most_images = 2**16
        dtype = float_type(device.precision, torch.device(device.device))
        self.model = _load_model(folder, recipe.name, dtype).to(device.device).eval()
        tokenizer = dialect.tokenizer
        self._end_tokens = dialect.end_tokens(self.model)
        # Tags of thinking stay in the text, so that what lies between them can be found.
        added = tokenizer.added_tokens_decoder.items()
        self._unspoken = {id for id, token in added if token.special and not is_thinking_tag(token.content)}
        schema = self._read.schema
        self._grammar = schema and JsonGrammar(schema, tokenizer, self._end_tokens, one_sentence=not recipe.prompt)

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

    def _answer_or_refuse(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        """A processor refuses a whole batch for one image, such as a very thin strip. Each is then tried alone."""
        try:
            inputs = self._dialect.encode(jpegs, prompts)
        except ValueError as error:
            if len(jpegs) == 1:
                return [Reply(None, f"The model's processor refused it: {error}", ErrorKind.REFUSED)]
            return [self._answer_or_refuse([jpeg], [prompt])[0] for jpeg, prompt in zip(jpegs, prompts, strict=True)]
        return self._generate(inputs)

    @torch.inference_mode()
    def _generate(self, inputs: Any) -> list[Reply]:
        answers = self._dialect.generate(
            self.model,
            inputs.to(self.model.device, self.model.dtype),
            max_new_tokens=self._recipe.max_tokens,
            do_sample=False,
            num_beams=1,
            logits_processor=[self._grammar.for_batch()] if self._grammar else None,
        )
        prompts = inputs.get("attention_mask", torch.zeros(len(answers), 0, dtype=torch.int))  # BLIP has none.
        replies = []
        for tokens, asked in zip(answers.tolist(), prompts.sum(dim=1).tolist(), strict=True):
            length = next((at for at, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
            reply = self._read(self._decode(tokens[:length]), was_cut=length == len(tokens))
            replies.append(reply._replace(input_tokens=asked, output_tokens=length))
        return replies

    def _decode(self, tokens: list[int]) -> str:
        """Together with the answer's start, as some tokenizers drop the space before a first word."""
        tokenizer = self._dialect.tokenizer
        start = tokenizer.encode(self._dialect.answer_start, add_special_tokens=False) if tokens else []
        return tokenizer.decode([token for token in start + tokens if token not in self._unspoken])


def _load_model(folder: str, name: str, dtype: torch.dtype) -> Any:
    with _loading(name):
        loaded: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:  # They would be random, and so would the captions.
            raise ValueError(f"its files lack weights, such as {min(report['missing_keys'])}")
    return model


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A model's files and its chat template can make transformers raise anything.
        raise InputError(
            f"{name} cannot be loaded. It must be an image-text-to-text model with safetensors weights, and need "
            f"no code of its own. The cause: {' '.join(str(error).split())[:300]}"
        ) from None
