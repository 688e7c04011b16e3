"""Where this machine keeps what is slow to make and safe to delete."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from ray_caption.storage import files

_MAX_BYTES = 512 * 2**20
_ALWAYS_KEPT = 3
"""One job may need several large files at once, as an ensemble with a fallback does."""
_CHECKSUM_BYTES = 4


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAY_CAPTION_CACHE") or caches / "ray-caption")


def read_cached(name: str) -> bytes | None:
    """None if the file is absent or damaged."""
    path = cache_folder() / name
    try:
        with path.open("rb") as file:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # Its time says when it was last used.
    return data if data and checksum == _checksum(data) else None


def write_cached(name: str, data: bytes) -> None:
    """Files with the same suffix make room for it, the longest unused first."""
    path = cache_folder().absolute() / name
    with suppress(OSError):  # A read-only home only costs time.
        files.write_bytes(str(path), _checksum(data) + data)
        held = 0
        newest_first = sorted(path.parent.glob(f"*{path.suffix}"), key=lambda each: -each.stat().st_mtime_ns)
        for number, each in enumerate(newest_first):
            held += each.stat().st_size
            if held > _MAX_BYTES and number >= _ALWAYS_KEPT:
                each.unlink()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
