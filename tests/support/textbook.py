"""simNet's training as a textbook has it: a caption a row, padded, with every decoder layer inside the time loop."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ray_caption.models.decoders.attention import Attention
from ray_caption.models.decoders.interface import Topics
from ray_caption.models.decoders.layers import lstm_update
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.text.vocabulary import PAD


def attend(attention: Attention, hidden: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return torch.bmm(
        attention.score(attention.query(hidden)[:, None], keys).softmax(dim=1).transpose(1, 2), values
    ).squeeze(1)


def summed_loss(
    model: SimNet, grids: Tensor, topics: Topics, captions: list[list[list[int]]], smoothing: float
) -> Tensor:
    images = [image for image, texts in enumerate(captions) for _ in texts]
    words = pad_sequence([torch.tensor(text) for texts in captions for text in texts], padding_value=PAD)
    words = words.to(grids.device)
    encoded = model.encode(
        grids[images], Topics(topics.words[images])
    )  # The projection and the keys stay outside the loop.
    hidden, memory = model.start(encoded, 1)
    logits, log_odds = [], []
    for previous in words[:-1]:
        seen = attend(model.input_attention, hidden, encoded.input_keys, encoded.cells)
        gates = model.word_gates(model.dropout(model.embed(previous)))
        hidden, memory = lstm_update(gates + model.recurrent_gates(torch.cat([seen, hidden], dim=1)), memory)
        out = model.dropout(hidden)
        seen = attend(model.output_attention, out, encoded.output_keys, encoded.cells)
        topic = attend(model.topic_attention, out, encoded.topic_keys, encoded.topics)
        context = model.context(torch.cat([topic, out], dim=1)).tanh()
        merged, _, gate_log_odds = model.merge(out, context, model.visual(seen).tanh())
        logits.append(model.output(model.output_dropout(merged)))
        log_odds.append(gate_log_odds.flatten())
    targets = words[1:].flatten()
    penalty = model.settings.gate_penalty * (torch.cat(log_odds).float().square() * (targets != PAD)).sum()
    return penalty + F.cross_entropy(
        torch.cat(logits).float(), targets, ignore_index=PAD, label_smoothing=smoothing, reduction="sum"
    )
