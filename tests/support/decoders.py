"""Every variant of both decoders, at toy sizes and in float64."""

import torch
from torch.nn.utils.rnn import unpack_sequence

from ray_caption.config.settings import ModelSettings
from ray_caption.models.captioning_model import DECODERS
from ray_caption.models.decoders.interface import Topics
from ray_caption.text.vocabulary import END, START
from ray_caption.training.loop.batches import make_batch
from tests.support.ablation_rows import ROWS

G, E, D, CHANNELS, WORDS = 7, 5, 6, 9, 13
CAPTIONS = [
    [[START, 4, 5, END], [START, 6, 7, 8, 9, 10, END]],
    [[START, 11, END]],
    [[START, 12, 4, 4, END], [START, 5, END], [START, 9, 8, 7, 6, END]],
]
TABLE_3 = ("baseline", "input", "output", "input-output", "topic", "topic-gate", "no-gate", "simnet")
SIMNETS = {name: ROWS[name].model for name in TABLE_3} | {
    "no layer norm": {"layer_norm": False},
    "own scorer": {"shared_scorer": False, "gate_size": 2},
    "sharp gate": {"gate_temperature": 0.5},
    "fixed gate": {"gate": 0.8},
    "gate without topics": {"topic_attention": False},
}
SEMANTIC = {
    name: {"decoder": "attfcn", **settings}
    for name, settings in {
        "ATT": {},
        "input only": {"output_attention": False},
        "output only": {"input_attention": False},
        "MAX": {"fusion": "max"},
        "CON": {"fusion": "concatenate"},
    }.items()
}
VARIANTS = SIMNETS | SEMANTIC


def make(variant="simnet", name_size=0):
    torch.manual_seed(0)
    sizes = {"visual_attention_size": 4, "topic_attention_size": 3, "topics": 2}
    paper = {"input_attention": True, "shared_scorer": True, "gate_temperature": 1}
    settings = ModelSettings(grid_size=G, embedding_size=E, hidden_size=D, **sizes, **paper | VARIANTS[variant])
    model = DECODERS[settings.decoder](settings.architecture(), CHANNELS, WORDS, name_size)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    name = torch.randn(3, name_size).double() if name_size else None
    return (
        model.double().eval(),
        torch.randn(3, 4, CHANNELS).double(),
        Topics(torch.tensor([[4, 9], [12, 5], [7, 8]]), name),
    )


def linear(layer, x):
    return layer.weight @ x + layer.bias


def teacher_forced(model, grids, topics):
    """Each caption's logits, under its image and its place among the image's captions."""
    batch = make_batch(grids, topics, CAPTIONS)
    logits = model(batch.grids, batch.topics, batch.words, batch.rows).logits
    places = [divmod(slot, batch.rows.width) for slot in batch.rows.slots.tolist()]
    return dict(zip(places, unpack_sequence(batch.words._replace(data=logits)), strict=True))
