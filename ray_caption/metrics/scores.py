"""Corpus scores for captions. CIDEr weighs words by the whole set, so scores of parts must never be averaged."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from ray_caption.metrics import java
from ray_caption.metrics.spice import spice_scores
from ray_caption.text.tokens import tokenize

_ByImage = dict[int, list[str]]


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """CIDEr alone and without Java, for validation."""
    return float(cider_by_image(captions, references).mean())


def cider_by_image(captions: Sequence[str], references: Sequence[Sequence[str]]) -> NDArray[np.float64]:
    return _cider(*_tokenized(captions, references, _plain_tokenize))


def interval(by_image: NDArray[np.float64]) -> tuple[float, float]:
    """The 95% bootstrap interval of a mean over images. It leaves out the luck of a training seed."""
    random = np.random.default_rng(0)
    low, high = np.quantile([random.choice(by_image, len(by_image)).mean() for _ in range(2000)], [0.025, 0.975])
    return float(low), float(high)


class Scorer:
    """Scores captions against one set of references, as pycocoevalcap does. `references[i]` belong to caption i."""

    def __init__(self, references: Sequence[Sequence[str]], has_java: bool) -> None:
        self._references, self._has_java = references, has_java
        self._tokenize = java.ptb_tokenize if has_java else _plain_tokenize

    def cider_by_image(self, captions: Sequence[str]) -> NDArray[np.float64]:
        return _cider(*_tokenized(captions, self._references, self._tokenize))

    def all_scores(self, captions: Sequence[str], corenlp: Path | None) -> tuple[dict[str, float], NDArray[np.float64]]:
        """The scores under pycocoevalcap's names, and each image's CIDEr. With `corenlp`, SPICE is among them."""
        with java.meteor_scorer() if self._has_java else nullcontext() as start_meteor:
            truth, guesses = _tokenized(captions, self._references, self._tokenize)
            meteor = start_meteor(truth, guesses) if start_meteor else None
            bleu, _ = Bleu(4).compute_score(truth, guesses, verbose=0)
            rouge, by_image = float(Rouge().compute_score(truth, guesses)[0]), _cider(truth, guesses)
            scores = {f"Bleu_{n}": value for n, value in enumerate(bleu, 1)}
            scores |= {"METEOR": meteor.result()} if meteor else {}
        scores |= {"ROUGE_L": rouge, "CIDEr": float(by_image.mean())}
        return scores | (spice_scores(truth, guesses, corenlp) if corenlp else {}), by_image


def _cider(truth: _ByImage, guesses: _ByImage) -> NDArray[np.float64]:
    has_words = any(text for texts in truth.values() for text in texts)
    return Cider().compute_score(truth, guesses)[1] if has_words else np.zeros(len(truth))


def _plain_tokenize(texts: Sequence[str]) -> list[str]:
    return [" ".join(tokenize(text)) for text in texts]


def _tokenized(
    captions: Sequence[str], references: Sequence[Sequence[str]], tokenizer: Callable[[Sequence[str]], list[str]]
) -> tuple[_ByImage, _ByImage]:
    done = iter(tokenizer([*(text for texts in references for text in texts), *captions]))
    truth = {image: [next(done) for _ in texts] for image, texts in enumerate(references)}
    return truth, {image: [text] for image, text in enumerate(done)}


def topic_quality(
    topics: Sequence[Sequence[str]], captions: Sequence[Sequence[str]], words: Collection[str]
) -> dict[str, float]:
    """Precision, recall and F1 of each image's topics against those of `words` that its captions have."""
    known = set(words)
    mentioned = [known & {word for text in texts for word in tokenize(text)} for texts in captions]
    hits = sum(len(said & set(given)) for given, said in zip(topics, mentioned, strict=True))
    precision, recall = (hits / max(1, sum(map(len, sets))) for sets in (topics, mentioned))
    return {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall or 1)}
