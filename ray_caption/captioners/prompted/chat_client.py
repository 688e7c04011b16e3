"""Captions from a server's chat completions. It tells a fault of the job, of the server and of one image apart."""

import asyncio
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.completions import Completions, RejectedError, UnavailableError
from ray_caption.captioners.prompted.reply import Reply, ReplyReader
from ray_caption.config.settings import PromptSettings
from ray_caption.errors import InputError, TemporaryError
from ray_caption.images.decoding import blank_jpeg
from ray_caption.storage.tables import ErrorKind
from ray_caption.text.prompts import DEFAULT_PROMPT, fill_prompt

_SERVER_ERROR = 500
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1, 600
_TRIAL_PHOTOS = 3


class ChatClient:
    """Keeps `in_flight` requests open, over all the threads that call it."""

    def __init__(self, recipe: PromptedRecipe, settings: PromptSettings, in_flight: int) -> None:
        self._recipe, self._tries = recipe, settings.request_tries
        reader = ReplyReader(recipe)
        self._server = Completions(recipe, settings, reader)
        prompt = fill_prompt(recipe.prompt or DEFAULT_PROMPT, defaultdict(str))
        self._test = blank_jpeg(), reader.schema.asking(prompt) if reader.schema else prompt
        self._slots, self._checking = asyncio.Semaphore(in_flight), asyncio.Lock()
        self._paused_until = 0.0
        self._is_answering = self._settings_work = False
        # The loop has a thread of its own, as the caller may be in one already, in a notebook for example.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop, self._server.client.close), daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def __call__(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        """Raises InputError for a wrong key, model or setting, and TemporaryError while the server is down."""
        replies = asyncio.run_coroutine_threadsafe(self._caption_all(jpegs, prompts), self._loop)
        try:
            return replies.result()
        finally:
            replies.cancel()  # After Ctrl-C, nothing more is sent.

    async def _caption_all(self, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
        photos, done = list(zip(jpegs, prompts, strict=True)), []
        async with self._checking:
            if not self._is_answering:
                test, has_thought = await self._check_server()
                self._is_answering = True
                try:
                    done = [] if self._settings_work else await self._check_settings(test, has_thought, photos)
                except InputError:
                    self._is_answering = False
                    raise
                self._settings_work = True
        return done + await asyncio.gather(*(self._caption(*photo) for photo in photos[len(done) :]))

    async def _check_server(self) -> tuple[Reply, bool]:
        """A server that rejects a plain grey image would reject every photo."""
        name, url = self._recipe.name, self._server.url
        while True:
            try:
                return await self._ask_patiently(*self._test)
            except UnavailableError as error:
                if error.status != _SERVER_ERROR or not self._server.give_way(str(error)):
                    raise TemporaryError(f"{url} does not serve {name}: {error}.") from None
            except RejectedError as error:
                if option := next((each for each in self._recipe.request_options if each in str(error)), None):
                    raise InputError(
                        f"{url} does not take {option}. Change `request_options`. It says: {error}."
                    ) from None
                if not self._server.give_way(str(error)):
                    raise InputError(
                        f"{name} takes no image with this prompt at {url}. Check the name and the account. "
                        f"It says: {error}."
                    ) from None

    async def _check_settings(self, test: Reply, has_thought: bool, photos: list[tuple[bytes, str]]) -> list[Reply]:
        """Stop a job whose every row would be paid for and lost. Returns the replies to any photos that this took."""
        limit = self._recipe.max_tokens
        # A photo gives far more to think about than a grey square does.
        if has_thought and (test.output_tokens > limit / 2 or (test.advice and not test.misfit and not test.caption)):
            raise InputError(
                f"{self._recipe.name} thinks before it answers, and `max_tokens={limit}` leaves too little room for "
                "that. Raise it to a few thousand, or turn the thinking down in `request_options`, as with "
                "{reasoning_effort: none} or, on vLLM and llama.cpp, {chat_template_kwargs: {enable_thinking: false}}."
            )
        if not test.advice:
            return []
        replies = await asyncio.gather(*(self._caption(*photo) for photo in photos[:_TRIAL_PHOTOS]))
        if all(reply.advice for reply in replies):  # Otherwise only the grey image was to blame.
            raise InputError(
                f"{self._recipe.name} failed on the test image and on the first photos. {replies[0].advice}"
            )
        return replies

    async def _caption(self, jpeg: bytes, prompt: str) -> Reply:
        async with self._slots:
            if not self._is_answering:
                return Reply(None, "The server was not answering.", ErrorKind.UNREACHABLE)
            try:
                return await self._ask_until_sure(jpeg, prompt)
            except RejectedError as error:
                # An empty account is rejected with the same status as a bad image.
                kind = ErrorKind.REFUSED if await self._serves_others() else ErrorKind.UNREACHABLE
                return Reply(None, f"The server refused it: {error}.", kind)
            except UnavailableError as error:
                return Reply(None, f"The server gave no caption: {error}.", ErrorKind.UNREACHABLE)
            except InputError as error:
                await self._serves_others()
                return Reply(None, str(error), ErrorKind.UNREACHABLE)

    async def _serves_others(self) -> bool:
        """A failure is the image's fault only if another image gets through."""
        if self._is_answering:
            try:
                await self._ask(*self._test)
                return True
            except (UnavailableError, RejectedError, InputError):
                self._is_answering = False  # The finished captions are kept, and the next block stops the job.
        return False

    async def _ask_until_sure(self, jpeg: bytes, prompt: str) -> Reply:
        """llama.cpp answers a bad image with 500, so that status may be a refusal too."""
        try:
            return (await self._ask_patiently(jpeg, prompt))[0]
        except UnavailableError as error:
            if not await self._serves_others():
                raise
            status = error.status
        try:
            return (await self._ask(jpeg, prompt))[0]
        except UnavailableError as again:
            if status == again.status == _SERVER_ERROR:
                return Reply(None, f"The server fails on it: {again}.", ErrorKind.REFUSED)
            raise

    async def _ask_patiently(self, jpeg: bytes, prompt: str) -> tuple[Reply, bool]:
        for retry in range(self._tries - 1):
            with suppress(UnavailableError):
                return await self._ask(jpeg, prompt)
            await asyncio.sleep(min(_FIRST_PAUSE_SECONDS * 2**retry, _MAX_PAUSE_SECONDS) * random.uniform(0.5, 1))
        return await self._ask(jpeg, prompt)

    async def _ask(self, jpeg: bytes, prompt: str) -> tuple[Reply, bool]:
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            return await self._server.ask(jpeg, prompt)
        except UnavailableError as error:
            # Retry-After speaks to the whole client, so all requests wait.
            self._paused_until = max(self._paused_until, time.monotonic() + min(error.pause, _MAX_PAUSE_SECONDS))
            raise


def _run(loop: asyncio.AbstractEventLoop, close: Callable[[], Awaitable[None]]) -> None:
    loop.run_forever()
    loop.run_until_complete(close())
    loop.close()
