"""Where this machine keeps what is slow to make and safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAY_CAPTION_CACHE") or caches / "ray-caption")
