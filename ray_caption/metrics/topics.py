"""How well topics match captions (simNet's Table 4)."""

from collections.abc import Collection, Sequence

from ray_caption.data.tokens import tokenize


def topic_quality(
    topics: Sequence[Sequence[str]], captions: Sequence[Sequence[str]], words: Collection[str]
) -> dict[str, float]:
    """Precision, recall and F1 of each image's topics against those of `words` that its captions have."""
    known = set(words)
    mentioned = [known & {word for text in texts for word in tokenize(text)} for texts in captions]
    hits = sum(len(said & set(given)) for given, said in zip(topics, mentioned, strict=True))
    precision, recall = (hits / max(1, sum(map(len, sets))) for sets in (topics, mentioned))
    return {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall or 1)}
