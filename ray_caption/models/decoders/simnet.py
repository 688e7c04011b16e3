"""simNet, the stepwise image-topic merging network (Liu et al., EMNLP 2018). Equation numbers are the paper's.

A part that the settings switch off is None, as in the rows of the paper's Table 3.
Names that end in `gates` are the LSTM's pre-activations. `gate` alone is the merging gate.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from ray_caption.config.decoders import SimNetSettings
from ray_caption.config.settings import TrainSettings
from ray_caption.models.decoders.attention import Attention, Rows, Scorer
from ray_caption.models.decoders.interface import Decoder, DecoderOutput, State, Step, Topics
from ray_caption.models.decoders.layers import Dropout, Layer, for_time_loop, lstm_update
from ray_caption.models.devices import widen


class Encoded(NamedTuple):
    """What simNet computes once for each image."""

    cells: Tensor
    """V, (B, k, g)."""
    image_gates: Tensor | None
    """(B, 4d): the share of the gates that stays the same at every step. It is that of the name, if there is one,
    and without input attention that of the mean cell."""
    topics: Tensor
    """T, (B, m, e)."""
    input_keys: Tensor | None
    output_keys: Tensor | None
    topic_keys: Tensor | None


class Prediction(NamedTuple):
    """What simNet makes of its hidden states."""

    logits: Tensor
    attention: dict[str, Tensor]
    gate_log_odds: Tensor | None


class SimNet(Decoder[Encoded]):
    """An LSTM that attends over the grid and over the topics. A gate merges the two for each word."""

    word_weights = ("embed.weight", "output.weight", "output.bias")
    gate_freedom = 1.0
    """While training warms the gate up, this rises from 0, which holds the gate at 0.5."""

    def __init__(self, settings: SimNetSettings, channels: int, vocabulary_size: int, name_size: int = 0) -> None:
        super().__init__()
        g, e, d = settings.grid_size, settings.embedding_size, settings.hidden_size
        wide, narrow = settings.visual_attention_size, settings.topic_attention_size
        self.settings = settings
        self.gated = settings.gate == "learned" and (settings.output_attention or settings.topic_attention)
        # With no visual output to weigh against, the gate weighs the topic against the hidden state.
        self.gates_topic = self.gated and not settings.output_attention

        self.project = nn.Linear(channels, g)
        self.normalise = nn.LayerNorm(g) if settings.layer_norm else nn.Identity()
        self.embed = nn.Embedding(vocabulary_size, e)
        self.input_attention = Attention(g, d, wide) if settings.input_attention else None
        # The LSTM's weights are split by input, so that the words' share can leave the time loop.
        self.word_gates = nn.Linear(e, 4 * d)
        self.recurrent_gates = nn.Linear(g + d, 4 * d, bias=False)
        self.output_attention = Attention(g, d, wide) if settings.output_attention else None
        if settings.output_attention:
            self.visual = nn.Linear(g, e)
        self.topic_attention = Attention(e, d, narrow) if settings.topic_attention else None
        self.context = nn.Linear(e + d if settings.topic_attention and not self.gates_topic else d, e)
        if self.gated:
            shared = settings.shared_scorer and settings.topic_attention
            width = narrow if shared else settings.gate_size
            self.own_scorer = None if shared else Scorer(d, width)
            self.context_key = nn.Linear(e, width)
            self.visual_key = nn.Linear(e, width)
        self.output = nn.Linear(e, vocabulary_size)
        if name_size:
            self.embed_name = nn.Linear(name_size, e)
            self.name_gates = nn.Linear(e, 4 * d, bias=False)
            nn.init.zeros_(self.name_gates.weight)  # A model that gains names starts as it was.
        self.dropout = Dropout(settings.dropout)
        self.output_dropout = Dropout(settings.dropout / 2)

    def warm_up(self, epochs: float, settings: TrainSettings) -> None:
        self.gate_freedom = epochs / settings.gate_warm_up if epochs < settings.gate_warm_up else 1

    def encode(self, grids: Tensor, topics: Topics) -> Encoded:
        """Project the grids (Eq. 1), embed the topics, and compute every attention's keys."""
        cells = self.dropout(self.normalise(F.relu(self.project(grids))))
        embedded = self.topic_vectors(topics)
        attentions = [(self.input_attention, cells), (self.output_attention, cells), (self.topic_attention, embedded)]
        keys = (attention.key(values) if attention else None for attention, values in attentions)
        image_weight = self.recurrent_gates.weight[:, : self.settings.grid_size]
        image_gates = None if self.input_attention else F.linear(cells.mean(dim=1), image_weight)
        if self.embed_name:  # The sentence must be built around the name, so the LSTM sees it from the first word.
            name_gates = self.name_gates(self.dropout(embedded[:, 0]))
            image_gates = name_gates if image_gates is None else image_gates + name_gates
        return Encoded(cells, image_gates, embedded, *keys)

    def input_gates(self, encoded: Encoded, rows: Rows, words: Tensor) -> Tensor:
        """The share of the LSTM's gates that does not depend on its state."""
        gates = self.word_gates(self.dropout(self.embed(words)))
        return gates if encoded.image_gates is None else gates + encoded.image_gates.index_select(0, rows.images)

    @property
    def recurrent_weight(self) -> Tensor:
        """The weights of the rest."""
        weight = self.recurrent_gates.weight
        return weight if self.input_attention else weight[:, self.settings.grid_size :]

    def recur(
        self, encoded: Encoded, rows: Rows, state: State, input_gates: Tensor, recurrent_gates: Layer
    ) -> tuple[State, dict[str, Tensor]]:
        """Input attention (Eq. 2-4), then the LSTM (Eq. 5)."""
        (hidden, memory), weights = state, {}
        inputs = hidden
        if self.input_attention:
            seen, weights["input"] = self.input_attention(hidden, encoded.input_keys, encoded.cells, rows)
            inputs = torch.cat([seen, hidden], dim=1)
        return lstm_update(input_gates + recurrent_gates(inputs), memory), weights

    def predict(self, encoded: Encoded, rows: Rows, hidden: Tensor) -> Prediction:
        """Topic attention (Eq. 10-13), output attention (Eq. 6-8), the gate, and the logits of Eq. 18."""
        hidden, weights, log_odds = self.dropout(hidden), {}, None
        sources = [hidden]
        if self.topic_attention:
            topic, weights["topic"] = self.topic_attention(hidden, encoded.topic_keys, encoded.topics, rows)
            sources = [hidden] if self.gates_topic else [topic, hidden]
        merged = context = torch.tanh(self.context(torch.cat(sources, dim=1)))
        if self.output_attention:
            seen, weights["output"] = self.output_attention(hidden, encoded.output_keys, encoded.cells, rows)
            merged, weights["gate"], log_odds = self.merge(hidden, context, torch.tanh(self.visual(seen)))
        elif self.gates_topic:
            merged, weights["gate"], log_odds = self.merge(hidden, topic, context)
        return Prediction(self.output(self.output_dropout(merged)), weights, log_odds)

    def merge(self, hidden: Tensor, topic_side: Tensor, other_side: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The merging gate (Eq. 14-17): the mixture, the gate, and a learned gate's log-odds.

        In the paper, it scores both sides with topic attention's weights.
        """
        if isinstance(self.settings.gate, float):
            gate, log_odds = topic_side.new_full((len(topic_side), 1), self.settings.gate), None
        else:
            scorer = self.own_scorer or self.topic_attention
            assert scorer is not None
            query, score = scorer.query(hidden), scorer.score
            difference = score(query, self.context_key(topic_side)) - score(query, self.visual_key(other_side))
            sharpness = (self.gate_freedom if self.training else 1) / self.settings.gate_temperature
            log_odds = difference * sharpness
            gate = torch.sigmoid(log_odds)
        return gate * topic_side + (1 - gate) * other_side, gate, log_odds

    def start(self, encoded: Encoded, width: int) -> State:
        return (encoded.cells.new_zeros(len(encoded.cells) * width, self.settings.hidden_size),) * 2

    def step(self, encoded: Encoded, state: State, words: Tensor) -> Step:
        rows = Rows.evenly(len(encoded.cells), len(words), words.device)
        recurrent_gates = functools.partial(F.linear, weight=self.recurrent_weight)
        state, input_weights = self.recur(encoded, rows, state, self.input_gates(encoded, rows, words), recurrent_gates)
        logits, output_weights, _ = self.predict(encoded, rows, state[0])
        return Step(widen(logits).log_softmax(dim=1), state, input_weights | output_weights)

    def forward(self, grids: Tensor, topics: Topics, words: PackedSequence, rows: Rows) -> DecoderOutput:
        encoded = self.encode(grids, topics)
        sizes = words.batch_sizes.tolist()
        all_rows = rows.over_time(sizes)
        input_gates = self.input_gates(encoded, all_rows, words.data)
        recurrent_gates, input_gates = for_time_loop(self.recurrent_weight, input_gates)

        state, hidden_states = self.start(encoded, rows.width), []
        for unfinished, gates in zip(sizes, input_gates.split(sizes), strict=True):
            state = tuple(part[:unfinished] for part in state)
            state, _ = self.recur(encoded, rows.first(unfinished), state, gates, recurrent_gates)
            hidden_states.append(state[0])
        # Nothing after the LSTM feeds back, so all the steps are predicted at once.
        logits, _, log_odds = self.predict(encoded, all_rows, torch.cat(hidden_states))
        if log_odds is None:
            return DecoderOutput(logits)
        # A gate that reaches 0 or 1 gets no gradient from the words, and nor does the side that it shuts out.
        return DecoderOutput(logits, self.settings.gate_penalty * widen(log_odds).square().sum())
