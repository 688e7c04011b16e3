"""Where a backbone comes from, and what pins it down. Free of torch, so that a driver starts quickly."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from ray_caption.data.images import DecodeOptions
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


class Preprocessing(BaseModel):
    resize: Literal["squash"] = "squash"
    """The whole photo is fitted to a square: a crop would lose objects."""
    size: int
    interpolation: str
    mean: list[float]
    std: list[float]

    def decode_options(self, max_pixels: int) -> DecodeOptions:
        return DecodeOptions(self.size, self.interpolation, max_pixels)


class BackboneSpec(BaseModel):
    name: str
    sha256: str
    architecture: str
    arguments: dict[str, Any]
    preprocessing: Preprocessing

    def identity(self) -> dict[str, Any]:
        """All that decides the grids. The same weights under another name are the same backbone."""
        return self.model_dump(exclude={"name"})

    @property
    def id(self) -> str:
        return fingerprint(self.identity())


@dataclass(frozen=True)
class BackboneFiles:
    spec: BackboneSpec
    weights: bytes


def fetch_backbone(name: str) -> BackboneFiles:
    """Read a timm model from a folder, or from the Hugging Face hub unless it is in the hub's cache."""
    if files.is_folder(files.resolve(name)):
        name = files.resolve(name)
        paths = [files.join(name, file) for file in (_CONFIG, _WEIGHTS)]
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        paths = [_from_hub(name, file) for file in (_CONFIG, _WEIGHTS)]
    else:
        raise InputError(f"The backbone {name} is neither a folder nor a hub name such as timm/resnet50.a1_in1k.")
    try:
        config, weights = json.loads(files.read_bytes(paths[0])), files.read_bytes(paths[1])
        trained_with = config["pretrained_cfg"]
        spec = BackboneSpec(
            name=name,
            sha256=hashlib.sha256(weights).hexdigest(),
            architecture=config["architecture"],
            arguments=config.get("model_args", {}),
            preprocessing=Preprocessing(
                size=trained_with["input_size"][-1],
                **{key: trained_with[key] for key in ("interpolation", "mean", "std")},
            ),
        )
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        raise InputError(f"{name} is not a timm model: that takes timm's {_CONFIG} and a {_WEIGHTS}.") from None
    return BackboneFiles(spec, weights)


def fetch_pinned_backbone(spec: BackboneSpec) -> BackboneFiles:
    """The very weights that a model was trained on."""
    weights = fetch_backbone(spec.name).weights
    if hashlib.sha256(weights).hexdigest() != spec.sha256:
        raise InputError(
            f"The backbone {spec.name} has changed since this model was trained on it. "
            f"Restore the weights whose SHA-256 is {spec.sha256}."
        )
    return BackboneFiles(spec, weights)


def _from_hub(name: str, file: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    if isinstance(cached := try_to_load_from_cache(name, file), str):
        return cached
    try:
        return hf_hub_download(name, file)
    except Exception as error:  # The hub's errors have no common base.
        raise InputError(
            f"The backbone {name} is not a folder, and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network."
        ) from error
