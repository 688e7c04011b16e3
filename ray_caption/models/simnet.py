"""simNet, the stepwise image-topic merging network (Liu et al., EMNLP 2018). Equation numbers are the paper's."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from ray_caption.models.attention import Attention, Rows
from ray_caption.models.decoder import State, Step
from ray_caption.models.devices import widen
from ray_caption.models.lstm import Layer, for_time_loop, lstm_update
from ray_caption.settings import ModelSettings


class Encoded(NamedTuple):
    cells: Tensor
    """V, (B, k, g)."""
    topics: Tensor
    """T, (B, m, e)."""
    input_keys: Tensor
    output_keys: Tensor
    topic_keys: Tensor


class SimNet(nn.Module):
    def __init__(self, settings: ModelSettings, channels: int, vocabulary_size: int) -> None:
        super().__init__()
        g, e, d = settings.grid_size, settings.embedding_size, settings.hidden_size
        self.project = nn.Linear(channels, g)
        self.normalise = nn.LayerNorm(g) if settings.layer_norm else nn.Identity()
        self.embed = nn.Embedding(vocabulary_size, e)
        self.input_attention = Attention(g, d, settings.visual_attention_size)
        # The LSTM's weights are split by input, so that the words' share can leave the time loop.
        self.word_gates = nn.Linear(e, 4 * d)
        self.recurrent_gates = nn.Linear(g + d, 4 * d, bias=False)
        self.output_attention = Attention(g, d, settings.visual_attention_size)
        self.visual = nn.Linear(g, e)
        self.topic_attention = Attention(e, d, settings.topic_attention_size)
        self.context = nn.Linear(e + d, e)
        self.context_key = nn.Linear(e, settings.topic_attention_size)
        self.visual_key = nn.Linear(e, settings.topic_attention_size)
        self.output = nn.Linear(e, vocabulary_size)
        self.dropout = nn.Dropout(settings.dropout)
        self.output_dropout = nn.Dropout(settings.dropout / 2)
        self.hidden_size = d

    def encode(self, grids: Tensor, topics: Tensor) -> Encoded:
        """Project the grids (Eq. 1), embed the topics' word ids, and compute every attention's keys."""
        cells = self.dropout(self.normalise(F.relu(self.project(grids))))
        embedded = self.embed(topics)
        return Encoded(
            cells,
            embedded,
            self.input_attention.key(cells),
            self.output_attention.key(cells),
            self.topic_attention.key(embedded),
        )

    def recur(
        self, encoded: Encoded, rows: Rows, state: State, word_gates: Tensor, recurrent_gates: Layer
    ) -> tuple[State, Tensor]:
        """Input attention (Eq. 2-4), then the LSTM (Eq. 5). Returns the new state and the attention weights."""
        hidden, memory = state
        query = self.input_attention.query(hidden)
        attended, weights = self.input_attention(query, encoded.input_keys, encoded.cells, rows)
        return lstm_update(word_gates + recurrent_gates(torch.cat([attended, hidden], dim=1)), memory), weights

    def predict(self, encoded: Encoded, rows: Rows, hidden: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Output attention (Eq. 6-8), topic attention (Eq. 10-13), the gate, and the logits of Eq. 18."""
        hidden = self.dropout(hidden)
        query = self.output_attention.query(hidden)
        attended, cell_weights = self.output_attention(query, encoded.output_keys, encoded.cells, rows)
        visual = torch.tanh(self.visual(attended))

        query = self.topic_attention.query(hidden)
        topic, topic_weights = self.topic_attention(query, encoded.topic_keys, encoded.topics, rows)
        context = torch.tanh(self.context(torch.cat([topic, hidden], dim=1)))

        merged, gate = self.merge(query, context, visual)
        return self.output(self.output_dropout(merged)), {"output": cell_weights, "topic": topic_weights, "gate": gate}

    def merge(self, query: Tensor, context: Tensor, visual: Tensor) -> tuple[Tensor, Tensor]:
        """The merging gate (Eq. 14-17), which scores both sides with topic attention's query and weights."""
        score = self.topic_attention.score
        gate = torch.sigmoid(score(query, self.context_key(context)) - score(query, self.visual_key(visual)))
        return gate * context + (1 - gate) * visual, gate

    def start(self, encoded: Encoded, width: int) -> State:
        zeros = encoded.cells.new_zeros(len(encoded.cells) * width, self.hidden_size)
        return zeros, zeros

    def step(self, encoded: Encoded, state: State, words: Tensor) -> Step:
        rows = Rows.evenly(len(encoded.cells), len(words) // len(encoded.cells), words.device)
        word_gates = self.word_gates(self.dropout(self.embed(words)))
        state, input_weights = self.recur(encoded, rows, state, word_gates, self.recurrent_gates)
        logits, attention = self.predict(encoded, rows, state[0])
        return Step(widen(logits).log_softmax(dim=1), state, {"input": input_weights, **attention})

    def forward(self, grids: Tensor, topics: Tensor, words: PackedSequence, rows: Rows) -> Tensor:
        """Teacher-forced logits, one row for each of `words.data`. `rows` places the captions, longest first."""
        encoded = self.encode(grids, topics)
        sizes = words.batch_sizes.tolist()
        state: State = (encoded.cells.new_zeros(sizes[0], self.hidden_size),) * 2
        hidden = []
        word_gates = self.word_gates(self.dropout(self.embed(words.data)))
        recurrent_gates, word_gates = for_time_loop(self.recurrent_gates, word_gates)
        for unfinished, gates in zip(sizes, word_gates.split(sizes), strict=True):
            state = tuple(part[:unfinished] for part in state)
            state, _ = self.recur(encoded, rows.first(unfinished), state, gates, recurrent_gates)
            hidden.append(state[0])
        # Nothing after the LSTM feeds back, so all the steps are predicted at once.
        slots = torch.cat([rows.slots[:size] * len(sizes) + time for time, size in enumerate(sizes)])
        return self.predict(encoded, Rows(slots, rows.width * len(sizes)), torch.cat(hidden))[0]
