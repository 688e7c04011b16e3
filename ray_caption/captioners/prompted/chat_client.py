"""Captions from a server's chat completions. It tells a fault of the job, of the server and of one image apart."""

import base64
import os
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.base import Reply, reply_from_text
from ray_caption.config.settings import PromptSettings
from ray_caption.errors import InputError, TemporaryError
from ray_caption.images.decoding import blank_jpeg
from ray_caption.sources.deadlines import with_deadlines, within
from ray_caption.sources.downloads import retry_after
from ray_caption.sources.urls import safe_message
from ray_caption.storage.tables import ErrorKind

_KEY = "OPENAI_API_KEY"
_IMAGE_REFUSED = (400, 413, 415, 422)
_BUSY = (408, 409, 425, 429)
_SERVER_ERROR = 500
_TEST_PROMPT = "Describe this image."
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1, 600


class _UnavailableError(Exception):
    """A request failed for a reason that may pass."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class _TimedAdapter(HTTPAdapter):
    """Its requests keep to the deadline of `within`, through a proxy too."""

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options)
        with_deadlines(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        return manager if proxy.lower().startswith("socks") else with_deadlines(manager)  # SOCKS has its own pools.


class ChatClient:
    """Sends each image in a request of its own, with `in_flight` of them at a time."""

    def __init__(self, recipe: PromptedRecipe, settings: PromptSettings, in_flight: int) -> None:
        self._recipe, self._settings = recipe, settings
        self._url = (settings.endpoint or "").rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ.get(_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{_KEY} has a character that no key has. Set it again.")
        self._session = requests.Session()
        self._session.mount(self._url, _TimedAdapter(pool_maxsize=in_flight))
        self._threads = ThreadPoolExecutor(in_flight)
        self._limit_name = "max_tokens"
        self._paused_until = 0.0
        self._answering = threading.Event()

    def __call__(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        """Raises InputError for a wrong key or model, and TemporaryError while the server is down."""
        if not self._answering.is_set():
            self._check_server()
        return list(self._threads.map(self._caption, jpegs, prompts))

    def _check_server(self) -> None:
        """A server that refuses a plain grey image would refuse every photo."""
        try:
            reply = self._ask_patiently(blank_jpeg(), _TEST_PROMPT)
        except _UnavailableError as error:
            raise TemporaryError(f"{self._url} does not serve {self._recipe.name}: {error}.") from None
        if self._limit_name == "max_tokens" and "max_completion_tokens" in (reply.error or ""):
            self._limit_name = "max_completion_tokens"  # OpenAI's newer models take only this name, and Ollama not.
            self._check_server()
        elif reply.error_kind == ErrorKind.REFUSED:
            raise InputError(
                f"{self._recipe.name} takes no image at {self._url}. Check the name and the account. {reply.error}"
            )
        self._answering.set()

    def _caption(self, jpeg: bytes, prompt: str) -> Reply:
        if not self._answering.is_set():
            return Reply(None, "The server was not answering.", ErrorKind.UNREACHABLE)
        try:
            reply = self._ask_patiently(jpeg, prompt)
        except _UnavailableError as error:
            return self._after_last_try(jpeg, prompt, error)
        # An empty account is refused with the same status as a bad image.
        if reply.error_kind == ErrorKind.REFUSED and not self._serves_others():
            return reply._replace(error_kind=ErrorKind.UNREACHABLE)
        return reply

    def _serves_others(self) -> bool:
        """A failure is the image's fault only if another image gets through."""
        with suppress(_UnavailableError):
            if self._answering.is_set() and self._ask(blank_jpeg(), _TEST_PROMPT).error_kind != ErrorKind.REFUSED:
                return True
        self._answering.clear()  # The block's finished captions are kept, and the next block stops the job.
        return False

    def _after_last_try(self, jpeg: bytes, prompt: str, error: _UnavailableError) -> Reply:
        """llama.cpp answers a bad image with 500."""
        unreachable = Reply(None, f"The server gave no caption: {error}.", ErrorKind.UNREACHABLE)
        if not self._serves_others():
            return unreachable
        try:
            return self._ask(jpeg, prompt)
        except _UnavailableError as again:
            is_lasting = error.status == again.status == _SERVER_ERROR
            return Reply(None, f"The server fails on it: {again}.", ErrorKind.REFUSED) if is_lasting else unreachable

    def _ask_patiently(self, jpeg: bytes, prompt: str) -> Reply:
        for retry in range(self._settings.request_tries - 1):
            with suppress(_UnavailableError):
                return self._ask(jpeg, prompt)
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**retry, _MAX_PAUSE_SECONDS) * random.uniform(0.5, 1))
        return self._ask(jpeg, prompt)

    def _ask(self, jpeg: bytes, prompt: str) -> Reply:
        response = self._post(jpeg, prompt)
        status = response.status_code
        if status == requests.codes.ok:
            return self._read(response)
        said = f"{status} {self._message(response)}"
        if status in _BUSY or status >= _SERVER_ERROR:
            # Retry-After speaks to the whole client, so all threads wait.
            pause = min(retry_after(response.headers), _MAX_PAUSE_SECONDS)
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            raise _UnavailableError(said, status)
        if status in _IMAGE_REFUSED:
            return Reply(None, f"The server refused it: {said}.", ErrorKind.REFUSED)
        is_account = status in (401, 402, 403)
        advice = (
            f"Check {_KEY} on each node, and its account" if is_account else "Check the model's name and the endpoint"
        )
        raise InputError(f"{self._url} answers {self._recipe.name} with {said}. {advice}.")

    def _post(self, jpeg: bytes, prompt: str) -> requests.Response:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": prompt}]
        body = {
            "model": self._recipe.name.removeprefix("openai:"),
            "messages": [{"role": "user", "content": content}],
            self._limit_name: self._recipe.max_tokens,
        }
        if self._limit_name == "max_tokens":  # The newer models refuse a temperature too.
            body["temperature"] = 0
        while (pause := self._paused_until - time.monotonic()) > 0:
            time.sleep(pause)
        try:
            # No redirect is followed, so the key and the photos go only where they were sent.
            with within(seconds := self._settings.request_seconds):
                return self._session.post(self._url, json=body, auth=self._sign, timeout=seconds, allow_redirects=False)
        except requests.RequestException as error:
            raise _UnavailableError(f"no whole answer came ({type(error).__name__})") from None

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _read(self, response: requests.Response) -> Reply:
        try:
            answer: Any = response.json()
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            text, ending = choice["message"].get("content") or "", choice.get("finish_reason")
            tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
            reply = reply_from_text(text, ending == "length", self._recipe)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _UnavailableError("its answer was no chat completion") from None
        if ending == "content_filter" or choice["message"].get("refusal"):
            reply = Reply(None, "The server's content filter refused it.", ErrorKind.REFUSED)
        return reply._replace(input_tokens=tokens[0], output_tokens=tokens[1])

    def _message(self, response: requests.Response) -> str:
        """What the server says is wrong. Some repeat the key in that."""
        message = response.text or response.reason
        with suppress(ValueError, LookupError, TypeError):
            message = str(response.json()["error"]["message"])
        message = message.replace(self._key, "[key]") if self._key else message
        return safe_message(message).rstrip(".")
