"""From a text or a photo to a vector of the kind that an output stores."""

import functools
from typing import TYPE_CHECKING

from ray_caption.artifacts.backbone_files import BackboneSpec
from ray_caption.artifacts.model_folder import describe_model, frozen_backbones, load_model
from ray_caption.artifacts.recipe import EmbeddingKind
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.config.settings import UrlSettings
from ray_caption.errors import InputError
from ray_caption.images.loading import load_pixels
from ray_caption.retrieval.vectors import Floats

if TYPE_CHECKING:
    from ray_caption.captioners.encoding.grid_encoder import GridEncoder


def text_vector(model_folder: str, text: str) -> Floats:
    """For a model whose embeddings are of the joint kind."""
    encoder, prompt = _text_encoder(model_folder), text.lower()  # SigLIP learned from lower case.
    (tokens,) = encoder.count_tokens([prompt])
    if tokens > encoder.max_tokens:
        raise InputError(
            f"The text makes {tokens} tokens, and the text encoder reads {encoder.max_tokens}. Shorten it."
        )
    return encoder.encode([prompt])[0]


def photo_vector(model_folder: str, kind: EmbeddingKind, uri: str, urls: UrlSettings) -> Floats:
    import torch

    spec, encode = _photo_encoder(model_folder, kind)
    pixels, errors = load_pixels([uri], spec.preprocessing, urls)
    if errors:
        raise InputError(errors[0])
    with torch.inference_mode():
        return encode(pixels).embedding(kind)[0].numpy()


# An output names its copy of a model by the model's id, so these stay true.
@functools.lru_cache(maxsize=1)
def _text_encoder(model_folder: str) -> TextEncoder:
    return TextEncoder(describe_model(model_folder).backbone)


@functools.lru_cache(maxsize=1)
def _photo_encoder(model_folder: str, kind: EmbeddingKind) -> tuple[BackboneSpec, "GridEncoder"]:
    import torch

    from ray_caption.captioners.encoding.grid_encoder import torch_encoder

    model = load_model(model_folder)
    backbone = (None if kind == "joint" else model.tuned_backbone()) or frozen_backbones([model])[0]
    return backbone.spec, torch_encoder(backbone, torch.device("cpu"), torch.float32)
