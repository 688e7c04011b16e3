"""The review page's server. It listens on loopback, and answers only its own page, which has the token."""

import asyncio
import os
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from ray_caption.config.settings import UrlSettings
from ray_caption.datasets.annotations.dataset import MAX_CAPTION_CHARACTERS
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.pages.rendering import render, script, thumbnail_jpeg
from ray_caption.reviewing.session import OutOfDateError, Session
from ray_caption.reviewing.wording import in_words
from ray_caption.sources.reading import read_image
from ray_caption.storage import files

Search = Callable[[str], list[str]]
"""From a text to the `uri`s that fit it best."""
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_Asked = TypeVar("_Asked", bound=BaseModel)
_LOOPBACK, _PIXELS = "127.0.0.1", 960
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # The page has the rest of the policy.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_Caption = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_CAPTION_CHARACTERS)]


class _Next(BaseModel):
    queue: Literal["sample", "doubtful", "compare"]


class _Judgement(BaseModel):
    uri: str
    caption: str
    verdict: Literal["right", "wrong", "skip"]
    is_sampled: bool


class _Correction(BaseModel):
    uri: str
    seen: str | None
    caption: _Caption | None


class _Preference(BaseModel):
    uri: str
    captions: list[str] = Field(min_length=2, max_length=2)
    choice: Literal["first", "second", "tie", "skip"]


class _Report(BaseModel):
    wanted: float


class _Query(BaseModel):
    text: str


class _Nothing(BaseModel):
    pass


class Server:
    """Runs in a thread of its own from the start, until `close`."""

    def __init__(self, session: Session, search: Search, port: int, urls: UrlSettings, wanted: float) -> None:
        self._session, self._urls, self._token = session, urls, secrets.token_urlsafe(24)
        shown = {"name": files.name(session.folder), "compares": session.compares, "wanted": wanted}
        self._html = render("review.html", script=script("review.js"), **shown)
        app = web.Application(middlewares=[self._guard])
        app.add_routes([web.get("/", self._page), web.get("/photo", self._photo)])
        app.add_routes(
            [
                _route("next", _Next, session.next_in),
                _route("judge", _Judgement, session.judge),
                _route("correct", _Correction, session.correct),
                _route("prefer", _Preference, session.prefer),
                _route("corrected", _Nothing, session.corrected),
                _route("report", _Report, lambda wanted: in_words(session.report(wanted))),
                _route("search", _Query, lambda text: {"cards": session.cards(search(text))}),
            ]
        )
        try:
            listener = socket.create_server((_LOOPBACK, port))
        except (OSError, OverflowError) as error:
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise InputError(f"Port {port} cannot be used: {cause}. Choose another `port`.") from None
        self.url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={self._token}"
        self._loop, self._is_closed = asyncio.new_event_loop(), threading.Event()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)  # A log would have the token.
        self._run(self._runner.setup())
        self._run(web.SockSite(self._runner, listener).start())

    def wait(self) -> None:
        self._is_closed.wait()

    def close(self) -> None:
        if not self._is_closed.is_set():
            self._is_closed.set()
            self._run(self._runner.cleanup())
            self._run(self._loop.shutdown_default_executor())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        # Another site's name can be made to point at loopback. The port may differ, as through an SSH tunnel.
        host = request.headers.get("Host", "")
        is_local = host.partition(":")[0] in (_LOOPBACK, "localhost")
        is_own = request.headers.get("Origin", f"http://{host}") == f"http://{host}"
        token = request.query.get("token", "").encode(errors="replace")
        if is_local and is_own and secrets.compare_digest(token, self._token.encode()):
            response = await handler(request)
        else:
            response = _refusal(403, "Open the address that `ray-caption review` printed, with its token.")
        response.headers.update(_HEADERS)
        return response

    async def _page(self, request: web.Request) -> web.Response:
        return web.Response(body=self._html, content_type="text/html", charset="utf-8")

    async def _photo(self, request: web.Request) -> web.Response:
        """Decoded and encoded anew, so no file's own bytes are ever served."""
        uri = request.query.get("uri", "")
        if not await asyncio.to_thread(self._session.has_photo, uri):
            return _refusal(404, "The output has no such photo.")
        try:
            jpeg = await asyncio.to_thread(lambda: thumbnail_jpeg(read_image(uri, self._urls), _PIXELS))
        except Exception:  # It has moved or changed since it was captioned, and decoders raise anything.
            return _refusal(404, "This photo cannot be read now.")
        return web.Response(body=jpeg, content_type="image/jpeg")


def _route(name: str, asked: type[_Asked], act: Callable[..., Any]) -> web.RouteDef:
    """A POST of JSON, whose fields are the arguments of `act`."""

    async def handle(request: web.Request) -> web.Response:
        try:
            arguments = dict(asked.model_validate_json(await request.read()))
        except ValidationError as error:
            problem = error.errors()[0]
            return _refusal(400, f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}.")
        try:
            return web.json_response(await asyncio.to_thread(act, **arguments))
        except OutOfDateError as error:
            return _refusal(409, str(error), card=error.card)
        except (RayCaptionError, OSError) as error:
            return _refusal(400 if isinstance(error, InputError) else 503, str(error))

    return web.post(f"/{name}", handle)


def _refusal(status: int, message: str, **more: Any) -> web.Response:
    return web.json_response({"error": message, **more}, status=status)
