"""`hf:NAME`: a vision-language model of `transformers`, from the Hugging Face hub or from a folder."""

import hashlib
from pathlib import Path

from ray_caption.artifacts.backbone_files import is_hub_name
from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.captioners.prompted.base import Answerer, PromptedCaptioner
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
MODEL_FILES = (*_SMALL_FILES, "*.safetensors")
"""All that is fetched and loaded: no code, and no pickled weights."""


class HubCaptioner(PromptedCaptioner):
    """Each node downloads the weights into its own cache of the hub. They never pass through the driver."""

    @classmethod
    def full_name(cls, name: str) -> str:
        source = name.removeprefix("hf:")
        return f"hf:{files.resolve(source)}" if source and Path(source).expanduser().is_dir() else name

    @classmethod
    def find_revision(cls, name: str, pinned: str | None) -> str:
        source = name.removeprefix("hf:")
        if Path(source, "config.json").is_file():
            return _hash_of_folder(Path(source))
        repository, _, asked = source.partition("@")
        if not is_hub_name(repository):
            raise InputError(
                f"{name} names neither a local folder with a config.json, "
                "nor a model on the hub such as hf:HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        return pinned or _commit_on_hub(repository, asked or None)

    @property
    def needs(self) -> ActorNeeds:
        return ActorNeeds(cores=4, memory=8 * 2**30, cpu_batch=8, gpu_batch=32)

    def precision_on(self, device: str) -> str:
        if self.precision != "auto":
            return super().precision_on(device)
        # Some of these models overflow in float16. Only the worker knows whether its CPU is fast at bfloat16.
        return "bfloat16" if device == "cuda" else "auto"

    def answerer(self, device: DeviceConfig) -> Answerer:
        from ray_caption.captioners.prompted.generation import Generator, load_dialect

        # A model that cannot work is refused before its weights are downloaded.
        dialect = load_dialect(self._local_folder(_SMALL_FILES), self.recipe)
        return Generator(self._local_folder(MODEL_FILES), dialect, self.recipe, device)

    def _local_folder(self, patterns: tuple[str, ...]) -> str:
        from huggingface_hub import snapshot_download

        source = self.recipe.name.removeprefix("hf:")
        if source.startswith("/"):
            return source
        try:
            # The hub's client locks each file, so that the actors of one node share one download.
            repository = source.partition("@")[0]
            return snapshot_download(repository, revision=self.recipe.revision, allow_patterns=list(patterns))
        except Exception as error:  # The hub's errors have no common base.
            raise _not_fetched(source, error) from error


def _commit_on_hub(repository: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        # The cache keeps each file in a folder that is named after its commit.
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    except Exception as error:
        raise _not_fetched(repository, error) from error


def _not_fetched(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name} could not be downloaded from the Hugging Face hub ({type(error).__name__}). Check the name, "
        "the network, and HF_TOKEN if the model is gated. Or name a folder that all nodes have: hf:FOLDER."
    )


def _hash_of_folder(folder: Path) -> str:
    hashes = {}
    for path in (path for pattern in MODEL_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return fingerprint(hashes)
