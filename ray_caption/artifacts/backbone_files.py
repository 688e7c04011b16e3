"""Where a backbone comes from, and what pins it down. Free of torch, so that a driver starts quickly."""

import hashlib
import json
import os
import re
from typing import Any, Literal

from pydantic import BaseModel

from ray_caption.artifacts import transformers_format
from ray_caption.errors import InputError
from ray_caption.images.formats import DecodeOptions
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint

_CONFIG, _PREPROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_MIRROR = "RAY_CAPTION_BACKBONES"
_REVISIONS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The bundled models' backbones are pinned, so that a change on the hub cannot break them."""


class Preprocessing(BaseModel):
    """How a photo becomes a backbone's input."""

    resize: Literal["squash"] = "squash"
    """The whole photo is fitted to a square: a crop would lose objects."""
    size: int
    interpolation: str
    mean: list[float]
    std: list[float]

    def decode_options(self, max_pixels: int) -> DecodeOptions:
        return DecodeOptions(self.size, self.interpolation, max_pixels)


class BackboneSpec(BaseModel):
    """Names a backbone exactly, without holding its weights."""

    name: str
    sha256: str
    architecture: str
    arguments: dict[str, Any]
    preprocessing: Preprocessing
    grid: int | None = None
    """The side that the grid is pooled to."""

    def identity(self) -> dict[str, Any]:
        """All that decides the grids. The same weights under another name are the same backbone."""
        return self.model_dump(exclude={"name"}, exclude_none=True)

    @property
    def has_text_encoder(self) -> bool:
        return self.architecture == transformers_format.ARCHITECTURE and self.arguments.get("global_pool") == "map"

    def describe(self) -> str:
        pooled = f", pooled to {self.grid} x {self.grid}" if self.grid else ""
        return f"{self.name} ({self.preprocessing.size} px{pooled})"

    @property
    def id(self) -> str:
        return fingerprint(self.identity())


class BackboneFiles:
    """A backbone with its weights, ready to be sent to a worker.

    Without `weights`, they are read when first needed. A compiled form in the cache does not need them.
    """

    def __init__(self, spec: BackboneSpec, weights: bytes | None = None) -> None:
        self.spec, self._weights = spec, weights

    @property
    def weights(self) -> bytes:
        if self._weights is None:
            self._weights = _read_pinned(self.spec)
        return self._weights

    def __reduce__(self) -> tuple[Any, ...]:
        return BackboneFiles, (self.spec, self.weights)  # A worker may not reach the hub.


def fetch_backbone(name: str, size: int | None = None, grid: int | None = None) -> BackboneFiles:
    """Read a backbone from a folder, or from the Hugging Face hub unless it is in the hub's cache."""
    if files.is_folder(files.resolve(name)):
        name = files.resolve(name)
    try:
        config = json.loads(read_backbone_file(name, _CONFIG))
        if "pretrained_cfg" in config:
            architecture, arguments, inputs = config["architecture"], config.get("model_args", {}), _timm_inputs(config)
            if size not in (None, inputs.size) and config["pretrained_cfg"].get("fixed_input_size"):
                arguments |= {"img_size": size}
        elif transformers_format.is_supported(config):
            inputs = _transformers_inputs(json.loads(read_backbone_file(name, _PREPROCESSOR)))
            architecture = transformers_format.ARCHITECTURE
            arguments = transformers_format.timm_arguments(config) | {"img_size": size or inputs.size}
        else:
            raise ValueError
        weights = read_backbone_file(name, _WEIGHTS)
        spec = BackboneSpec(
            name=name,
            sha256=hashlib.sha256(weights).hexdigest(),
            architecture=architecture,
            arguments=arguments,
            preprocessing=inputs.model_copy(update={"size": size or inputs.size}),
            grid=grid,
        )
    except (FileNotFoundError, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{name} is not a timm model, nor a DINOv2, SigLIP or ViT of `transformers`, "
            f"with a {_CONFIG} and a {_WEIGHTS}."
        ) from None
    return BackboneFiles(spec, transformers_format.without_text_model(weights))


def _timm_inputs(config: dict[str, Any]) -> Preprocessing:
    trained_with = config["pretrained_cfg"]
    return Preprocessing(
        size=trained_with["input_size"][-1], **{key: trained_with[key] for key in ("interpolation", "mean", "std")}
    )


def _transformers_inputs(config: dict[str, Any]) -> Preprocessing:
    size = config.get("crop_size") or config["size"]
    return Preprocessing(
        size=size["height"] if isinstance(size, dict) else size,
        interpolation=transformers_format.RESAMPLING[config.get("resample", 2)],
        mean=config["image_mean"],
        std=config["image_std"],
    )


def fetch_pinned_backbone(spec: BackboneSpec) -> BackboneFiles:
    """The very weights that a model was trained on."""
    cached = _from_hub(spec.name, _WEIGHTS) if is_hub_name(spec.name) and not os.environ.get(_MIRROR) else None
    # The hub's cache names a large file by its SHA-256.
    is_checked = cached and os.path.basename(os.path.realpath(cached)) == spec.sha256
    return BackboneFiles(spec, None if is_checked else _read_pinned(spec))


def _read_pinned(spec: BackboneSpec) -> bytes:
    weights = read_backbone_file(spec.name, _WEIGHTS)
    if hashlib.sha256(weights).hexdigest() != spec.sha256:
        raise InputError(
            f"The backbone {spec.name} has changed since this model was trained on it. "
            f"Restore the weights whose SHA-256 is {spec.sha256}."
        )
    return transformers_format.without_text_model(weights)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not files.is_folder(files.resolve(name))


def read_backbone_file(name: str, file: str) -> bytes:
    return files.read_bytes(backbone_file(name, file))


def backbone_file(name: str, file: str) -> str:
    """Its path, in the backbone's folder, the mirror or the hub's cache."""
    if not is_hub_name(name):
        if not files.is_folder(files.resolve(name)):
            raise InputError(f"The backbone {name} is neither a folder nor a hub name such as timm/resnet50.a1_in1k.")
        return files.join(files.resolve(name), file)
    mirror = os.environ.get(_MIRROR)
    if not mirror:
        return _from_hub(name, file)
    path = files.join(files.resolve(mirror), name, file)
    if files.stat(path) is None:
        raise InputError(f"{_MIRROR} is set, and {path} does not exist. Copy the backbone's files there.")
    return path


def _from_hub(name: str, file: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    cached = try_to_load_from_cache(name, file, revision=_REVISIONS.get(name))
    if isinstance(cached, str):
        return cached
    if file == _WEIGHTS:
        log.info("Downloading the backbone %s, which happens once", name)
    try:
        return hf_hub_download(name, file, revision=_REVISIONS.get(name))
    except Exception as error:  # The hub's errors have no common base.
        raise InputError(
            f"The backbone {name} is not a folder, and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network, or name a folder of copies in {_MIRROR}."
        ) from error
