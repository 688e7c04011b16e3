"""Semantic attention (You et al., CVPR 2016). Equation numbers are the paper's, and its attributes are our topics."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from ray_caption.config.decoders import SemanticAttentionSettings
from ray_caption.models.decoders.attention import Rows
from ray_caption.models.decoders.interface import Decoder, DecoderOutput, State, Step, Topics
from ray_caption.models.decoders.layers import Dropout, for_time_loop, lstm_update
from ray_caption.models.devices import widen
from ray_caption.text.vocabulary import START

_EMBEDDING_SCALE = 0.3  # About GloVe's. The usual 1 would saturate the tied output.
_TINY = 1e-8


class Encoded(NamedTuple):
    overview: Tensor
    """x_0, (B, m)."""
    attributes: Tensor
    """E y^i, (B, attributes, d). MAX and CON leave one."""


class SemanticAttention(Decoder[Encoded]):
    """An LSTM that sees the image once, and attends over its attributes at its input and its output."""

    word_weights = ("embed.weight", "output_bias")

    def __init__(
        self, settings: SemanticAttentionSettings, channels: int, vocabulary_size: int, name_size: int = 0
    ) -> None:
        super().__init__()
        m, d, n = settings.grid_size, settings.embedding_size, settings.hidden_size
        self.settings, attends = settings, settings.fusion == "attention"
        self.project = nn.Linear(channels, m)
        self.embed = nn.Embedding(vocabulary_size, d)
        nn.init.normal_(self.embed.weight, std=_EMBEDDING_SCALE)
        if name_size:
            self.embed_name = nn.Linear(name_size, d)
        if settings.fusion == "concatenate" and settings.sees_topics:
            self.join = nn.Linear((settings.topics + bool(name_size)) * d, d)
        if settings.input_attention:
            self.input_relevance = nn.Linear(d, d, bias=False) if attends else None
            self.input_importance = nn.Parameter(torch.ones(d))
        self.input = nn.Linear(d, m)
        self.input_gates = nn.Linear(m, 4 * n)
        self.recurrent_gates = nn.Linear(n, 4 * n, bias=False)
        if settings.output_attention:
            self.output_relevance = nn.Linear(d, n, bias=False) if attends else None
            self.output_importance = nn.Parameter(torch.ones(n))
            self.to_state = nn.Linear(d, n)  # Eq. 9 adds a word vector to the state, which is wider.
        self.output = nn.Linear(n, d)
        self.output_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.dropout = Dropout(settings.dropout)
        self.output_dropout = Dropout(settings.dropout / 2)

    def encode(self, grids: Tensor, topics: Topics) -> Encoded:
        """Embed the global feature (Eq. 1) and the attributes."""
        attributes = self.topic_vectors(topics)
        if self.settings.fusion == "max":
            attributes = attributes.amax(dim=1, keepdim=True)
        elif self.settings.fusion == "concatenate" and self.settings.sees_topics:
            attributes = self.join(attributes.flatten(1))[:, None]
        return Encoded(self.project(grids.mean(dim=1)), attributes)

    def read(self, encoded: Encoded, rows: Rows, words: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The LSTM's input: the image at first, then the last word with input attention (Eq. 4, 6 and 7)."""
        embedded, weights = self.embed(words), {}
        if self.settings.input_attention:
            attended, weights["topic_input"] = _attend(rows, embedded, self.input_relevance, encoded.attributes)
            embedded = embedded + self.input_importance * attended
        inputs = self.input(embedded)
        inputs = torch.where((words == START)[:, None], encoded.overview.index_select(0, rows.images), inputs)
        return self.input_gates(self.dropout(inputs)), weights

    def predict(self, encoded: Encoded, rows: Rows, hidden: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Output attention (Eq. 8), and the logits of Eq. 9 through the transposed embeddings."""
        hidden, weights = self.dropout(hidden), {}
        if self.settings.output_attention:
            attended, weights["topic"] = _attend(rows, hidden, self.output_relevance, encoded.attributes.tanh())
            hidden = hidden + self.output_importance * self.to_state(attended)
        return F.linear(self.output_dropout(self.output(hidden)), self.embed.weight, self.output_bias), weights

    def start(self, encoded: Encoded, width: int) -> State:
        return (encoded.overview.new_zeros(len(encoded.overview) * width, self.settings.hidden_size),) * 2

    def step(self, encoded: Encoded, state: State, words: Tensor) -> Step:
        rows = Rows.evenly(len(encoded.overview), len(words), words.device)
        gates, input_weights = self.read(encoded, rows, words)
        state = lstm_update(gates + self.recurrent_gates(state[0]), state[1])  # Eq. 2
        logits, output_weights = self.predict(encoded, rows, state[0])
        return Step(widen(logits).log_softmax(dim=1), state, input_weights | output_weights)

    def forward(self, grids: Tensor, topics: Topics, words: PackedSequence, rows: Rows) -> DecoderOutput:
        encoded, sizes = self.encode(grids, topics), words.batch_sizes.tolist()
        (hidden, memory), all_hidden, every = self.start(encoded, rows.width), [], rows.over_time(sizes)
        # Neither attention feeds on the recurrence, so only the LSTM is left in the loop.
        all_gates, input_weights = self.read(encoded, every, words.data)
        recurrent_gates, all_gates = for_time_loop(self.recurrent_gates.weight, all_gates)
        for unfinished, gates in zip(sizes, all_gates.split(sizes), strict=True):
            hidden, memory = lstm_update(gates + recurrent_gates(hidden[:unfinished]), memory[:unfinished])
            all_hidden.append(hidden)
        logits, output_weights = self.predict(encoded, every, torch.cat(all_hidden))
        if self.settings.fusion != "attention":
            return DecoderOutput(logits)
        captions, p, q = every.slots // len(sizes), self.settings.penalty_p, self.settings.penalty_q
        count, later = len(grids) * rows.width, slice(sizes[0], None)  # Step 0 has no input attention.
        penalties = [regulariser(alpha[later], captions[later], count, p, q) for alpha in input_weights.values()]
        penalties += [regulariser(beta, captions, count, p, q) for beta in output_weights.values()]
        return DecoderOutput(logits, self.settings.attention_penalty * sum(penalties))  # Eq. 10


def _attend(rows: Rows, query: Tensor, relevance: nn.Linear | None, values: Tensor) -> tuple[Tensor, Tensor]:
    """Bilinear attention, the form of Eq. 6 and 8. A fused attribute is alone, and needs no `relevance`."""
    if relevance is None:
        return values[:, 0].index_select(0, rows.images), values.new_ones(len(query), 1)
    weights = rows.times(query, relevance(values).transpose(1, 2)).softmax(dim=1)
    return rows.times(weights, values), weights


def regulariser(weights: Tensor, captions: Tensor, count: int, p: float, q: float) -> Tensor:
    """Eq. 11, summed over the captions. `captions` numbers each row of `weights`, from 0 to below `count`."""
    weights = widen(weights)
    totals = weights.new_zeros(count, weights.shape[1]).index_add(0, captions, weights)
    # With q below 1, the gradient at a weight of exactly zero would be infinite.
    return torch.linalg.vector_norm(totals, p, dim=1).sum() + (weights + _TINY).pow(q).sum(dim=1).pow(1 / q).sum()
