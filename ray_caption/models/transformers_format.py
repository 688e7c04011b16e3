"""DINOv2, SigLIP and ViT as the `transformers` library stores them, translated for timm's VisionTransformer."""

import json
import re
from collections.abc import Mapping
from typing import Any

ARCHITECTURE = "vit_base_patch16_224"
"""Any plain ViT of timm's would do, as the arguments give every size."""
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}

_RENAMES = {
    r"^(vit|dinov2|vision_model)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layers?": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    # SigLIP's own names:
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding\.": "patch_embed.proj.",
    r"^post_layernorm": "norm",
    r"layer_norm(\d)": r"norm\1",
    r"self_attn\.q_proj": "attn.query",
    r"self_attn\.k_proj": "attn.key",
    r"self_attn\.v_proj": "attn.value",
    r"self_attn\.out_proj": "attn.proj",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.": "attn_pool.",
}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")
# SigLIP's configuration leaves out the sizes that are its library's defaults.
_SIGLIP = {
    "patch_size": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}


def is_supported(config: Mapping[str, Any]) -> bool:
    plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    return config.get("model_type") in ("dinov2", "siglip", "vit") and plain


def timm_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "siglip":
        sizes = _sizes(_SIGLIP | config["vision_config"])
        return sizes | {"class_token": False, "global_pool": "map", "act_layer": "gelu_tanh"}
    return _sizes(config)


def _sizes(config: Mapping[str, Any]) -> dict[str, Any]:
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


def without_text_model(data: bytes) -> bytes:
    """SigLIP's safetensors file, less the larger half that reads text. Slicing it takes no torch and no second copy."""
    start = 8 + int.from_bytes(data[:8], "little")
    if b'"text_model.' not in data[8:start]:
        return data
    header, parts, size = {}, [], 0
    for name, entry in json.loads(data[8:start]).items():
        if name.startswith("vision_model."):
            first, last = entry["data_offsets"]
            parts.append(memoryview(data)[start + first : start + last])
            header[name] = entry | {"data_offsets": [size, size := size + last - first]}
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *parts])


def timm_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Weights that already have timm's names come back as they are."""
    import torch

    if not any("embeddings.position_embedding" in name for name in weights):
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
    renamed["pos_embed"] = renamed["pos_embed"].view(1, *renamed["pos_embed"].shape[-2:])
    for part in ("weight", "bias"):
        if (joined := renamed.pop(f"attn_pool.attention.in_proj_{part}", None)) is not None:
            renamed[f"attn_pool.q.{part}"], renamed[f"attn_pool.kv.{part}"] = joined.tensor_split([len(joined) // 3])
    return renamed
