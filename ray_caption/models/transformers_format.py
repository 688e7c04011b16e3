"""DINOv2 and ViT as the `transformers` library stores them, translated for timm's VisionTransformer."""

import re
from collections.abc import Mapping
from typing import Any

ARCHITECTURE = "vit_base_patch16_224"
"""Any plain ViT of timm's would do, as the arguments give every size."""
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}

_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")


def is_supported(config: Mapping[str, Any]) -> bool:
    plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    return config.get("model_type") in ("dinov2", "vit") and plain


def timm_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / config["hidden_size"],
        "qkv_bias": config.get("qkv_bias", True),
        "init_values": config.get("layerscale_value"),
        "num_classes": 0,
    }


def timm_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Weights that already have timm's names come back as they are."""
    import torch

    if not any(name.endswith("embeddings.cls_token") for name in weights):
        return dict(weights)
    renamed = {}
    for name, value in weights.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(_UNUSED):
            renamed[name] = value
    for query in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("query", "qkv")] = torch.cat(parts)
    return renamed
