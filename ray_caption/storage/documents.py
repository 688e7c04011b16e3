"""Versioned JSON documents, and the fingerprints that name stored results."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from ray_caption.errors import InputError
from ray_caption.storage import files

Content = dict[str, Any]
Migration = Callable[[Content], object]
"""Changes a document's parsed JSON, in place, from one version to the next."""


def fingerprint(*parts: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def check_version(path: str, stored: object, newest: int) -> None:
    if not isinstance(stored, int) or stored < 1:
        raise InputError(f"{path} has no format version, so ray-caption did not write it.")
    if stored > newest:
        raise InputError(f"{path} has format version {stored}; this ray-caption reads up to {newest}. Upgrade it.")


def _migrate(content: Content, steps: Sequence[Migration]) -> None:
    try:
        for step in steps:
            step(content)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field has the wrong type ({error})") from None


class Document(BaseModel):
    """A JSON file with a fixed schema and a `format_version`."""

    MIGRATIONS: ClassVar[Sequence[Migration]] = ()
    """Its list in artifacts/migrations.py. Each step is a version."""

    @classmethod
    def format_version(cls) -> int:
        return 1 + len(cls.MIGRATIONS)

    def to_bytes(self) -> bytes:
        content = {"format_version": self.format_version(), **self.model_dump(mode="json")}
        return json.dumps(content, indent=1).encode() + b"\n"

    def save(self, path: str) -> None:
        files.write_bytes(path, self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Self:
        try:
            content = json.loads(data)
            version = content.get("format_version") if isinstance(content, dict) else None
            check_version(path, version, cls.format_version())
            _migrate(content, cls.MIGRATIONS[content["format_version"] - 1 :])
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {error}.") from None

    @classmethod
    def load(cls, path: str) -> Self:
        return cls.from_bytes(files.read_bytes(path), path)

    @classmethod
    def find(cls, path: str) -> Self | None:
        """The document, or None if it has not been written."""
        return cls.load(path) if files.stat(path) else None
