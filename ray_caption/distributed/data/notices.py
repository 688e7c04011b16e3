"""What an actor has to say before its first result, such as that it is compiling. Its own log reaches nobody."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ray_caption.distributed.cluster import compat
from ray_caption.progress import log

_POLL_SECONDS = 1


class Notices:
    """A place in Ray's store of small values. Actors post to it, and the driver logs what it finds there."""

    def __init__(self) -> None:
        self._key = f"ray-caption-notice-{secrets.token_hex(8)}"

    @contextmanager
    def posting(self) -> Iterator[None]:
        """In an actor. Warnings are left out, as they travel with the rows."""
        handler, level = _Poster(self._key), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            yield
        finally:
            log.setLevel(level)
            log.removeHandler(handler)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """In the driver. It logs each notice once, however many actors post it."""
        ended = threading.Event()

        def watch() -> None:
            told: set[str | None] = {None}
            while not ended.wait(_POLL_SECONDS):
                if (notice := compat.get_value(self._key)) not in told:
                    told.add(notice)
                    log.info("%s", notice)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            compat.delete_value(self._key)


class _Poster(logging.Handler):
    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            compat.put_value(self._key, record.getMessage())
