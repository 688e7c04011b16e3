"""`openai:NAME`: a model behind an OpenAI-compatible server, such as vLLM, llama.cpp, Ollama or a hosted service."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.captioners.prompted.base import Answerer, PromptedCaptioner
from ray_caption.errors import InputError

_REQUESTS_PER_WORKER = 16
_ROUNDS_PER_BLOCK = 4
_OUR_FIELDS = ("model", "messages", "stream", "n")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_SECRET_FIELD = re.compile(r'"([\w-]*[_-])?(api_?key|key|secret|password|authorization|(access|auth)_token)":', re.I)
_AZURE_QUERY = re.compile(r"(api-version=[\w.-]+)?")


@dataclass(frozen=True)
class ServerCaptioner(PromptedCaptioner):
    """It holds no key. Each actor reads OPENAI_API_KEY from its own environment."""

    def __post_init__(self) -> None:
        if self.recipe.name == "openai:":
            raise InputError("openai: needs the name that the server knows the model by, as in openai:my-model.")
        if self.settings.endpoint is None:
            raise InputError(
                f"{self.recipe.name} needs its server, such as `endpoint=http://127.0.0.1:8000/v1`. "
                "An output never keeps that, so name it in every run."
            )
        _check_endpoint(self.settings.endpoint)
        _check_options(self.recipe.request_options)

    @property
    def needs(self) -> ActorNeeds:
        requests = self.settings.requests_in_flight
        return ActorNeeds(
            uses_gpu=False,
            cpu_batch=_ROUNDS_PER_BLOCK * min(requests, _REQUESTS_PER_WORKER),
            max_workers=max(1, requests // _REQUESTS_PER_WORKER),
            images_at_once=requests,
        )

    def precision_on(self, device: str) -> str:
        return "requests to a server"

    def answerer(self, device: DeviceConfig) -> Answerer:
        from ray_caption.captioners.prompted.chat_client import ChatClient  # openai is slow to import.

        return ChatClient(self.recipe, self.settings, max(1, self.settings.requests_in_flight // device.workers))


def _check_endpoint(endpoint: str) -> None:
    """The message does not repeat it, as it may hold a secret."""
    try:
        parts = urlsplit(endpoint)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or "@" in parts.netloc or not _AZURE_QUERY.fullmatch(parts.query) or parts.fragment:
        raise InputError(
            "The endpoint must be a plain URL, such as http://127.0.0.1:8000/v1, with at most ?api-version=. "
            "A key goes in OPENAI_API_KEY."
        )


def _check_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name in _OUR_FIELDS:
            raise InputError(f"`request_options` cannot set {name}, which ray-caption depends on. Leave it out.")
        if name in _LIMIT_FIELDS and value is not None:
            raise InputError(f"Use the setting `max_tokens`, and not {name} in `request_options`.")
    if _SECRET_FIELD.search(json.dumps(options)):
        raise InputError(
            "An output stores `request_options`, so they cannot hold a secret. A key goes in OPENAI_API_KEY."
        )
