"""What every section of settings is built from: the base class, and the types that recur."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_WIDTH, MAX_COUNT = 16_384, 100_000


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | os.PathLike) else value


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """One section of a job file. It refuses keys that it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def given(self) -> dict[str, Any]:
        """The settings that someone chose, without the defaults."""
        return self.model_dump(exclude_unset=True)

    @classmethod
    def known(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Those of the values that are settings of this section."""
        return {name: value for name, value in values.items() if name in cls.model_fields}
