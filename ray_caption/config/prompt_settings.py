"""The settings of the models that take a prompt."""

import warnings
from typing import Annotated

from pydantic import Field, JsonValue, PositiveFloat

from ray_caption.config.section import Count, Location, Section

warnings.filterwarnings("ignore", 'Field name "schema" in "PromptSettings"')  # It hides a deprecated method.


class PromptSettings(Section):
    """For hf:, openai: and python: models."""

    prompt: Annotated[str, Field(min_length=1)] | None = None
    """What to ask of each image. `{column}` takes a value from the input list. Default: one plain sentence."""
    schema: Location | None = None  # type: ignore[assignment]
    """A file with a JSON Schema for the reply, whose fields become columns. An output keeps its content."""
    max_tokens: Count = 128
    """The longest reply of an hf: or openai: model, with its thinking. With a `schema`, the default is 512."""
    image_size: Annotated[int, Field(ge=16, le=8192)] = 512
    """The longest side, in pixels, of the photo that such a model is given. The photo keeps its shape."""
    tiles: bool = False
    """Let an hf: model cut the photo into tiles, which reads small print and costs many times more."""
    endpoint: str | None = None
    """The server of an openai: model, such as `http://127.0.0.1:8000/v1`. It is never stored."""
    requests_in_flight: Annotated[int, Field(ge=1, le=4096)] = 32
    """The most requests that the whole job has open at that server."""
    request_seconds: PositiveFloat = 120
    """How long a whole reply may take before the request is tried again."""
    request_tries: Annotated[int, Field(ge=1, le=100)] = 6
    """Tries of a request. The pause between them starts at a second and doubles."""
    request_options: dict[str, JsonValue] = {}
    """Further fields of each request, such as `{reasoning_effort: low}`. A null leaves out one of ours."""
