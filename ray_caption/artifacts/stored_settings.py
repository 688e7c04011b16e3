"""Settings as documents store them: plain names and values, which outlive the classes that wrote them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from ray_caption.config.decoders import DECODER_SETTINGS, DecoderSettings


def _decoder_settings(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    kind = DECODER_SETTINGS.get(str(stored.get("decoder")))
    if kind is None:
        raise ValueError(f"this ray-caption has no decoder {stored.get('decoder')}")
    return kind.model_validate(kind.known(stored))


StoredDecoder = Annotated[SerializeAsAny[DecoderSettings], BeforeValidator(_decoder_settings)]
