"""The `review` command."""

from typing import Any, Self

from ray_caption.config.settings import UrlSettings
from ray_caption.reviewing.server import Server
from ray_caption.reviewing.session import Session
from ray_caption.stages.search import search
from ray_caption.storage import files

_MATCHES = 24


class Review:
    """A review under way. As a context manager, it closes on leaving."""

    def __init__(self, session: Session, server: Server | None, error_rate: float) -> None:
        self._session, self._server, self._error_rate = session, server, error_rate
        self.url = server.url if server else None
        """The page's address, with its token."""

    def report(self) -> dict[str, Any]:
        """The error rates and cuts from all judgements so far, as `ray-caption review --json` prints them."""
        return self._session.report(self._error_rate)

    def wait(self) -> None:
        """Serve the page until the process is interrupted."""
        if self._server:
            self._server.wait()

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Review({self.url or self._session.folder})"


def review(
    output: files.PathLike,
    against: files.PathLike | None = None,
    *,
    error_rate: float = 0.1,
    port: int = 0,
    serve: bool = True,
    allow_private_urls: bool = False,
) -> Review:
    """Serve a page on this machine, to judge, correct and search an output's captions. It returns at once.

    Each judgement and correction is stored in the output as it is made. A job may be running on it.

    Args:
        output: A folder that `caption` wrote.
        against: Another output of the same photos, to compare it with blind.
        error_rate: The share of wrong captions that you can accept. The report suggests a cut that gives it.
        port: The port on 127.0.0.1. By default it is any free one.
        serve: Without it there is no page, and only the report.
        allow_private_urls: Fetch the page's photos from private addresses too.

    Returns:
        An object with the page's `url`, and the methods `report`, `wait` and `close`.

    Raises:
        InputError: There is no such output, the two outputs share no photo, or the port is taken.
    """

    def find(text: str) -> list[str]:
        return [match["uri"] for match in search(session.folder, text, top=_MATCHES)]

    session = Session(output, against)
    session.report(error_rate)  # It refuses a rate that is none.
    if not serve:
        return Review(session, None, error_rate)
    server = Server(session, find, port, UrlSettings(allow_private_urls=allow_private_urls), error_rate)
    session.write_parts()  # A review that was killed may have left some corrections out of them.
    return Review(session, server, error_rate)
