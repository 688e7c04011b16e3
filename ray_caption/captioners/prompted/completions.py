"""One chat completion through the `openai` client: what is sent, and what the servers' answers and errors mean."""

import asyncio
import base64
import json
import os
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.reply import Reply, ReplyReader
from ray_caption.captioners.prompted.schema import subschemas
from ray_caption.config.settings import PromptSettings
from ray_caption.errors import InputError
from ray_caption.sources.downloads import retry_after
from ray_caption.sources.urls import safe_message
from ray_caption.storage.tables import ErrorKind
from ray_caption.text.replies import has_thinking

_KEY = "OPENAI_API_KEY"
_REJECTED, _BUSY, _ACCOUNT = (400, 413, 415, 422), (408, 409, 425, 429), (401, 402, 403)
_FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "refusal")
_BROKEN_OFF = ("error", "abort")
_STRUCTURED_OUTPUT = ("response_format", "schema", "grammar", "structured")


class UnavailableError(Exception):
    """A request failed for a reason that may pass."""

    def __init__(self, cause: str, status: int | None = None, pause: float = 0) -> None:
        super().__init__(cause)
        self.status, self.pause = status, pause


class RejectedError(Exception):
    """The server will not take this request. The cause may be its image, a setting, or the account."""


class Completions:
    """Sends one image in each request. Use it from one event loop."""

    def __init__(self, recipe: PromptedRecipe, settings: PromptSettings, reader: ReplyReader) -> None:
        self._recipe, self._reader, self._seconds = recipe, reader, settings.request_seconds
        self._key = os.environ.get(_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{_KEY} has a character that no key has. Set it again.")
        endpoint = urlsplit(settings.endpoint or "")
        self.url = endpoint._replace(query="").geturl().rstrip("/").removesuffix("/chat/completions")
        # The client insists on a key, which a server of one's own does not.
        self._headers: dict[str, Any] = {} if self._key else {"Authorization": openai.omit}
        if self._key and endpoint.query:
            self._headers["api-key"] = self._key  # Azure's dated API reads it from here.
        limits = httpx2.Limits(max_connections=settings.requests_in_flight)
        self.client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            default_query=dict(parse_qsl(endpoint.query)),
            max_retries=0,  # Its retries would pause only one request, and would not stop at an empty account.
            timeout=None,  # It times each read alone, so a server that drips could hold a request for ever.
            # No redirect is followed, so the key and the photos go only where they were sent.
            http_client=openai.DefaultAioHttpClient(follow_redirects=False, limits=limits),
        )
        self._fields: dict[str, Any] = {"max_tokens": recipe.max_tokens, "temperature": 0}
        if reader.schema:
            schema = reader.schema.closed()
            # OpenAI's strict mode refuses a schema with an optional field.
            strict = all(
                set(part.get("properties", [])) <= set(part.get("required", [])) for part in subschemas(schema)
            )
            described = {"name": "caption", "schema": schema, "strict": strict}
            self._fields["response_format"] = {"type": "json_schema", "json_schema": described}

    def give_way(self, complaint: str) -> bool:
        """Change the field of ours that the server complains of. False if it names none."""
        fields = self._fields
        if "max_tokens" in fields and "max_completion_tokens" in complaint:
            # OpenAI's newer models take only this name, and Ollama only the other.
            fields["max_completion_tokens"] = fields.pop("max_tokens")
        elif "temperature" in fields and "temperature" in complaint.lower():
            del fields["temperature"]
        elif "response_format" in fields and any(word in complaint.lower() for word in _STRUCTURED_OUTPUT):
            if fields["response_format"]["json_schema"].pop("strict", False) is False:
                del fields["response_format"]
        else:
            return False
        return True

    async def ask(self, jpeg: bytes, prompt: str) -> tuple[Reply, bool]:
        """The reply, and whether the model thought first. Raises UnavailableError, RejectedError or InputError."""
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": prompt}]
        fields = self._fields | self._recipe.request_options
        body = {name: value for name, value in fields.items() if value is not None}
        body |= {"model": self._recipe.name.removeprefix("openai:"), "messages": [{"role": "user", "content": content}]}
        try:
            async with asyncio.timeout(self._seconds):
                # The typed `create` would walk through every request and reply, and servers bend those types.
                data = await self.client.post(
                    "/chat/completions", body=body, cast_to=bytes, options={"headers": self._headers}
                )
        except openai.APIStatusError as error:
            raise self._meaning_of(error) from None
        except (openai.APIConnectionError, TimeoutError) as error:
            raise UnavailableError(f"no whole answer came ({type(error.__cause__ or error).__name__})") from None
        try:
            return self._read(json.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UnavailableError("its answer was no chat completion") from None

    def _read(self, answer: Any) -> tuple[Reply, bool]:
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        ending, message = str(choice.get("finish_reason")).lower(), choice.get("message") or {}
        if ending in _BROKEN_OFF:
            raise UnavailableError("it broke off its answer")
        content = message.get("content") or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        text = "".join(part["text"] for part in parts if part["type"] == "text" and not part.get("thought"))
        types = {part["type"] for part in parts}
        if ending.startswith(_FILTERED) or message.get("refusal") or "refusal" in types:
            reply = Reply(None, "The server's content filter refused it.", ErrorKind.REFUSED)
        elif "message" in choice or ending == "length":
            reply = self._reader(text, ending == "length")
        else:
            raise UnavailableError("its answer had no message")
        read, written = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
        written = max(written, int(usage.get("total_tokens") or 0) - read)  # Some count thinking only in the total.
        signs_of_thinking = [
            message.get("reasoning") or message.get("reasoning_content"),
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
            types & {"thinking", "reasoning"},
            has_thinking(text),
            ending == "length" and not text.strip(),
        ]
        return reply._replace(input_tokens=read, output_tokens=written), any(signs_of_thinking)

    def _meaning_of(self, error: openai.APIStatusError) -> Exception:
        status, said = error.status_code, f"{error.status_code} {self._message(error)}"
        is_account = status in _ACCOUNT or "insufficient_quota" in (error.code, error.type)
        if not is_account and (status in _BUSY or isinstance(error, openai.InternalServerError)):
            return UnavailableError(said, status, retry_after(error.response.headers))
        if not is_account and status in _REJECTED:
            return RejectedError(said)
        advice = f"{_KEY} on each node, and its account's quota" if is_account else "the model's name and the endpoint"
        return InputError(f"{self.url} answers {self._recipe.name} with {said}. Check {advice}.")

    def _message(self, error: openai.APIStatusError) -> str:
        """What the server says is wrong. Gemini puts that in a list, and some repeat the key in it."""
        body: Any = error.body
        message = str(body or error.response.reason_phrase)
        with suppress(LookupError, TypeError):
            message = str(body[0]["error"]["message"] if isinstance(body, list) else body["message"])
        message = message.replace(self._key, "[key]") if self._key else message
        return safe_message(message).rstrip(".")
