"""Settings as documents store them: plain names and values, which outlive the classes that wrote them.

A name that the code no longer has is skipped. One that it has gained since is filled in by migrations.py.
"""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from ray_caption.config.decoders import DECODER_SETTINGS, DecoderSettings
from ray_caption.config.section import Section
from ray_caption.config.settings import DecodingSettings, TrainSettings


def _decoder_of(stored: dict[str, Any]) -> type[Section]:
    if str(stored.get("decoder")) not in DECODER_SETTINGS:
        raise ValueError(f"this ray-caption has no decoder {stored.get('decoder')}")
    return DECODER_SETTINGS[stored["decoder"]]


def _read_as(kind_of: Callable[[dict[str, Any]], type[Section]]) -> BeforeValidator:
    def read(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        kind = kind_of(stored)
        return kind.model_validate(kind.known(stored))

    return BeforeValidator(read)


StoredDecoder = Annotated[SerializeAsAny[DecoderSettings], _read_as(_decoder_of)]
StoredTraining = Annotated[TrainSettings, _read_as(lambda _: TrainSettings)]
StoredDecoding = Annotated[DecodingSettings, _read_as(lambda _: DecodingSettings)]
