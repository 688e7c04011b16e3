"""Constrained decoding with llguidance: a model may write only the tokens that keep its reply within a schema."""

import itertools
from collections.abc import Callable
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher

from ray_caption.captioners.prompted.schema import ReplySchema, subschemas
from ray_caption.errors import InputError

_LOOP_TOKENS, _LONGEST_TURN = 80, 16
_MAX_ITEMS = 20
"""Of an array without `maxItems`. A small model would repeat itself there until its tokens ran out."""
_ABBREVIATION = r"([A-Z]|St|Mt|Mrs?|Ms|Dr)\."
_ONE_SENTENCE = rf"^([A-Z]|{_ABBREVIATION})([^.]|[0-9]\.[0-9]|{_ABBREVIATION})+\.$"
"""Inside JSON, SmolVLM takes even "a short caption" for the start of a long description.

Or it lists the schema's words without end, which it seldom does if it must start with a capital.
"""


class JsonGrammar:
    """One schema, compiled for one tokenizer."""

    def __init__(self, schema: ReplySchema, tokenizer: Any, end_tokens: set[int], one_sentence: bool) -> None:
        bounded = schema.closed()
        caption = bounded["properties"]["caption"]
        if one_sentence and caption.keys() <= {"type", "title"}:  # Any other key says what the user wants.
            caption["pattern"] = _ONE_SENTENCE
        for part in subschemas(bounded):
            if "items" in part:
                part.setdefault("maxItems", max(_MAX_ITEMS, part.get("minItems", 0)))
        # What llguidance cannot enforce, such as uniqueItems, is left to the validation of the reply.
        grammar = LLMatcher.grammar_from_json_schema(
            bounded,
            overrides={
                "whitespace_flexible": False,
                "item_separator": ", ",
                "key_separator": ": ",
                "lenient": True,
                "coerce_one_of": True,
            },
        )
        self._end_tokens = sorted(end_tokens)
        try:
            tokens = llguidance.hf.from_tokenizer(tokenizer, eos_token=self._end_tokens)
        except ValueError as error:
            raise InputError(f"This model's tokenizer cannot be held to a `schema`: {error}") from None
        self._start = LLMatcher(tokens, grammar, log_level=0)
        if self._start.is_error():
            raise InputError(f"No reply can be held to this `schema`: {self._start.get_error()[:300]}")

    def for_batch(self) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """A logits processor for one call of `generate`."""
        matchers: list[LLMatcher] = []
        steps = itertools.count()

        def constrain(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            for matcher, token in zip(matchers, tokens[:, -1].tolist(), strict=False):
                if not matcher.is_stopped():  # A finished row is given padding.
                    matcher.consume_token(token)
            if not matchers:
                matchers.extend(self._start.deep_copy() for _ in tokens)
            masks = np.stack([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in matchers])
            allowed = np.unpackbits(masks, axis=1, count=logits.shape[1], bitorder="little")
            if next(steps) >= _LOOP_TOKENS:
                allowed[_is_in_a_loop(tokens)] = np.isin(np.arange(logits.shape[1]), self._end_tokens)
            return logits.masked_fill(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

        return constrain


def _is_in_a_loop(tokens: torch.Tensor) -> np.ndarray:
    """For each row. A greedy model never leaves such a loop, and its whole batch would wait until `max_tokens`."""
    last = tokens[:, -_LOOP_TOKENS:].cpu().numpy()
    return np.any([(last[:, turn:] == last[:, :-turn]).all(axis=1) for turn in range(1, _LONGEST_TURN + 1)], axis=0)
