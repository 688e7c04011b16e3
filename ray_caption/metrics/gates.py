"""How far simNet's gate leans to the topics for each word, as in Figure 4 of its paper."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.decoders.interface import replay
from ray_caption.text.topic_words import word_class
from ray_caption.text.vocabulary import END

_MIN_USES = 5


class GateStatistics:
    """Collects the gate under which each word was written. It stays empty for a model without a gate."""

    def __init__(self, model: CaptioningModel) -> None:
        self._model = model
        self._by_word: dict[str, list[float]] = defaultdict(list)

    def add(self, encoded: object, tokens: Tensor) -> None:
        gates = replay(self._model.decoder, encoded, tokens).get("gate")
        if gates is None:
            return
        words = tokens[:, : gates.shape[1]].flatten().tolist()
        for word, gate in zip(words, gates.flatten().tolist(), strict=True):
            if word > END:
                self._by_word[self._model.vocabulary.tokens[word]].append(gate)

    def by_word(self) -> dict[str, float]:
        return _means({word: gates for word, gates in self._by_word.items() if len(gates) >= _MIN_USES})

    def by_class(self) -> dict[str, float]:
        nouns = set(self._model.description.nouns or self._model.topic_words)
        classes: dict[str, list[float]] = defaultdict(list)
        for word, gates in self._by_word.items():
            classes[word_class(word, nouns)] += gates
        return _means(classes)


def _means(values: Mapping[str, list[float]]) -> dict[str, float]:
    """Highest first."""
    means = {key: statistics.fmean(each) for key, each in values.items()}
    return dict(sorted(means.items(), key=lambda pair: -pair[1]))
