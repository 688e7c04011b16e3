"""The text half of a SigLIP backbone, whose vectors lie in one space with the pooled vectors of images."""

import functools
import hashlib
import json
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ray_caption.artifacts.backbone_files import BackboneSpec, backbone_file, read_backbone_file
from ray_caption.errors import InputError
from ray_caption.progress import meter
from ray_caption.storage import files
from ray_caption.storage.local_cache import cache_folder

_BATCH_SIZE = 32
_SIGLIP_MAX_TOKENS = 64
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
"""The network uses neither, and `transformers` warns of its own defaults for them."""


class TextEncoder:
    """Turns texts into unit vectors. They are cached on disk, and the network is loaded only for a new text."""

    def __init__(self, spec: BackboneSpec) -> None:
        config = json.loads(read_backbone_file(spec.name, "config.json"))
        if config.get("model_type") != "siglip":
            raise InputError(
                f"The backbone {spec.name} has no text encoder, so it cannot match names to images. "
                "Use a model whose backbone is a SigLIP of `transformers`, such as siglip-fast."
            )
        self._spec, self._config = spec, config.get("text_config", {})
        self._cache = _VectorCache(spec.sha256)
        self.max_tokens: int = self._config.get("max_position_embeddings", _SIGLIP_MAX_TOKENS)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) for ids in self._token_ids(texts)]

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A unit vector for each text. None may have more than `max_tokens`."""
        vectors = self._cache.read(texts)
        missing = [text for text in dict.fromkeys(texts) if text not in vectors]
        with meter("Encoding", len(missing), "texts") as progress:
            for start in range(0, len(missing), _BATCH_SIZE):
                batch = missing[start : start + _BATCH_SIZE]
                encoded = dict(zip(batch, self._run(batch), strict=True))
                self._cache.write(encoded)  # An interrupted run goes on from here.
                vectors |= encoded
                progress.update(start + len(batch))
        return np.stack([vectors[text] for text in texts]).astype(np.float32)

    def _run(self, texts: Sequence[str]) -> NDArray[np.float16]:
        import torch

        # SigLIP was trained on texts that are padded to the full length with the end token, and not masked.
        padded = [ids + ids[-1:] * (self.max_tokens - len(ids)) for ids in self._token_ids(texts)]
        with torch.inference_mode():
            pooled = self._network(input_ids=torch.tensor(padded)).pooler_output
        return torch.nn.functional.normalize(pooled.float(), dim=1).half().numpy()

    def _token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text).ids for text in texts]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_buffer(read_backbone_file(self._spec.name, "tokenizer.json"))
        except FileNotFoundError:
            raise InputError(f"The backbone {self._spec.name} has no tokenizer.json. Copy its own there.") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @functools.cached_property
    def _network(self) -> Any:
        # These are slow to import, and cached vectors need none of them.
        import torch
        from safetensors import safe_open
        from transformers import SiglipTextConfig, SiglipTextModel
        from transformers.initialization import no_init_weights

        from ray_caption.models.compat import cpu_has_bfloat16

        with no_init_weights():  # Random weights take longer than all the rest.
            network = SiglipTextModel(SiglipTextConfig(**self._config | _NO_SPECIAL_TOKENS))
        dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
        with files.local_copy(backbone_file(self._spec.name, "model.safetensors")) as path:
            self._check(path)
            with safe_open(path, "pt") as file:  # Read whole, both halves would take 2 GB.
                keys = [key for key in list(file.keys()) if key.startswith("text_model.")]
                weights = {key.removeprefix("text_model."): file.get_tensor(key).to(dtype, copy=True) for key in keys}
        getattr(network, "text_model", network).load_state_dict(weights, strict=True, assign=True)
        return network.eval()

    def _check(self, path: str) -> None:
        with open(path, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self._spec.sha256:
                raise InputError(
                    f"The text encoder of {self._spec.name} is not the one that this model was made with. "
                    f"Restore the weights whose SHA-256 is {self._spec.sha256}."
                )


class _VectorCache:
    """One encoder's vectors by their text. A cache that cannot be read or written only costs time."""

    def __init__(self, sha256: str) -> None:
        self._path = cache_folder() / f"text-vectors-{sha256[:16]}.sqlite"

    def read(self, texts: Sequence[str]) -> dict[str, NDArray[np.float16]]:
        found = {}
        with suppress(OSError, sqlite3.Error), closing(self._connect()) as database:
            for text in texts:
                if row := database.execute("SELECT vector FROM vectors WHERE text = ?", [text]).fetchone():
                    found[text] = np.frombuffer(row[0], np.float16)
        return found

    def write(self, vectors: Mapping[str, NDArray[np.float16]]) -> None:
        rows = [(text, vector.tobytes()) for text, vector in vectors.items()]
        with suppress(OSError, sqlite3.Error), closing(self._connect()) as database, database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._path)
        database.execute("CREATE TABLE IF NOT EXISTS vectors (text TEXT PRIMARY KEY, vector BLOB)")
        return database
