"""A made-up list of names, in which each row's vector is an axis of its own, and a SigLIP with random weights."""

import json

import numpy as np
import torch

from ray_caption.artifacts.model_folder import Copying, ModelDescription
from ray_caption.artifacts.name_list import BUNDLED_NAMES, SCORING_FILE, NameList, Scoring, parse_table
from ray_caption.config.settings import ModelSettings
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.text.slots import SLOTS
from tests.support.scenes import THINGS
from tests.support.tiny import SIZES

WIDTH = 32
TABLE = """name\tplural\tform\tgeneral\tkind\tlevel\tprompt
animal\tanimals\tcount\t\tthing\tbroad
bird\tbirds\tcount\tanimal
bird\tbirds\tcount\tanimal\tthing\teveryday\ta brambling
owl\towls\tcount\tbird
hawk\thawks\tcount\tbird
eagle\teagles\tcount\tbird
crane\tcranes\tcount\tbird\tthing\teveryday\ta crane, the bird
barn owl\tbarn owls\tcount\towl\tthing\tspecific
wolf\twolves\tcount\tanimal
ocelot\tocelots\tcount\tanimal\tthing\tspecific
machine\tmachines
crane\tcranes\tcount\tmachine\tthing\teveryday\ta construction crane
rice\trice\tmass
jeans\tjeans\tplural
bar chart\tbar charts\tcount\t\tnon-photo
pie chart\tpie charts\tcount\t\tnon-photo
"""


def tiny_names(encoder="made-up"):
    """The bundled calibration, with plain values for the constants that decide the subject."""
    plain = {"scale": 100, "biases": {}, "broad_worth": 0.1, "step_worth": 2, "non_photo_share": 0.5}
    scoring = Scoring(**Scoring.load(str(BUNDLED_NAMES / SCORING_FILE)).model_dump() | plain)
    rows = parse_table(TABLE, "TABLE")
    return NameList.of(encoder, rows, np.eye(len(rows), WIDTH, dtype=np.float32), scoring)


def spare_axes(count):
    """Vectors for a user's names."""
    return np.eye(count, WIDTH, k=20, dtype=np.float32)


def image(names, cosines):
    """A (1, WIDTH) vector with these cosines to the rows, by prompt or else by name. The last axis takes the rest."""
    vector = sum(
        cosines.get(row.prompt or row.name, 0) * axis for row, axis in zip(names.rows, names.vectors, strict=True)
    )
    vector[-1] = np.sqrt(1 - vector @ vector)
    return torch.from_numpy(vector)[None]


def write_siglip(folder):
    """Its tokenizer makes a token of each letter, and 48 of them fit."""
    from tokenizers import Tokenizer, models, processors
    from transformers import SiglipConfig, SiglipModel

    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 128, "max_position_embeddings": 48, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    SiglipModel(SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32})).save_pretrained(folder)
    inputs = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(inputs))
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, [], unk_token="?"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_naming_model(folder, backbone, copies=True):
    """An untrained model on that SigLIP. One that copies names brings the made-up list."""
    description = ModelDescription(
        settings=ModelSettings(**SIZES).architecture(),
        backbone=backbone,
        channels=2 * WIDTH,
        training={},
        scores={},
        topic_words=list(THINGS),
        vocabulary=["a", "on", "the", *THINGS, *SLOTS * copies],
        copying=Copying(common=[]) if copies else None,
    )
    torch.manual_seed(0)
    CaptioningModel(description, tiny_names(backbone.sha256) if copies else None).to_stored({}).save(str(folder))
    return folder
