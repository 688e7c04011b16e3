"""A JSON Schema for a model's reply: its checks, its columns, and the caption that a fitting reply gives."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ray_caption.artifacts.caption_output import CONFIDENCE, EMBEDDING, KEYWORD_SCORES, KEYWORDS
from ray_caption.artifacts.corrections import CORRECTION_COLUMNS
from ray_caption.captioners.spec import Caption
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.tables import CAPTIONS
from ray_caption.storage.text_files import read_json
from ray_caption.text.replies import bare_answer

Schema = dict[str, Any]
_OUR_COLUMNS = {*CAPTIONS.names, CONFIDENCE.name, KEYWORDS.name, KEYWORD_SCORES.name, EMBEDDING.name}
_OUR_COLUMNS |= {column.name.removeprefix("_") for column in CORRECTION_COLUMNS}
_OUR_COLUMNS |= {"file_name", "image_id"}  # Exports read or add these.
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_MAX_DEPTH = 4
"""What lies deeper is stored as JSON text, which also ends a schema that refers to itself."""


class MisfitError(Exception):
    """A reply does not fit the schema."""


class _Column(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any]

    def stored(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is no JSON number")
    return float(value)


_SCALARS = {
    "string": _Column(pa.string(), str),
    "integer": _Column(pa.int64(), int),
    "number": _Column(pa.float64(), _finite),
    "boolean": _Column(pa.bool_(), bool),
}
_JSON_TEXT = _Column(pa.string(), lambda value: json.dumps(value, ensure_ascii=False))


def read_schema(path: str) -> Schema:
    """Raises InputError unless replies can be checked against it, and its fields can be columns."""
    if files.stat(files.resolve(path)) is None:
        raise InputError(f"The schema {path} does not exist. Name a file with a JSON Schema.")
    schema = read_json(files.resolve(path))
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise InputError(f"{path} is no JSON Schema of an object.")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
        for part in subschemas(schema):
            if "$ref" in part and not _referred(schema, part["$ref"]):
                raise InputError(f"{path} refers to {part['$ref']}, which is not in that file. Put it under $defs.")
        _check_fields(path, schema)
    except SchemaError as error:
        raise InputError(f"{path} is no valid JSON Schema. At {error.json_path}: {error.message[:200]}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or a $ref in it leads back to itself.") from None
    return schema


def _check_fields(path: str, schema: Schema) -> None:
    fields = schema.get("properties", {})
    if schema.get("type", "object") != "object" or _column(schema, fields.get("caption")) != _SCALARS["string"]:
        raise InputError(f'{path} must describe an object, with "caption": {{"type": "string"}} in its properties.')
    if "keywords" in fields and _column(schema, fields["keywords"]).type != KEYWORDS.type:
        raise InputError(f"In {path}, keywords must be an array of strings. For anything else, use another name.")
    taken = set(_OUR_COLUMNS)
    for name in (name for name in fields if name not in ("caption", "keywords")):
        if name.lower() in taken or not name.strip() or name.startswith("_") or not name.isprintable():
            raise InputError(
                f"{path} has a field {name!r}, and the output needs that name or cannot hold it. Rename it."
            )
        taken.add(name.lower())
        _column(schema, fields[name])
    if unknown := [name for name in schema.get("required", []) if name not in fields]:
        raise InputError(f"{path} requires {unknown[0]!r}, which is not among its properties. Add it there.")


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema, and every schema within it."""
    if isinstance(schema, dict):
        yield schema
        for part in DRAFT202012.subresources_of(schema):
            for each in part if isinstance(part, list) else [part]:
                yield from subschemas(each)


def _referred(root: Schema, reference: str) -> Any:
    """None for a reference to anything outside the schema. An empty registry fetches nothing."""
    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError):
        return None


def _column(root: Schema, part: Any, depth: int = 0) -> _Column:
    """A field that may have several types besides null is stored as JSON text."""
    if not isinstance(part, dict) or depth > _MAX_DEPTH:
        return _JSON_TEXT
    if "$ref" in part:
        return _column(root, _referred(root, part["$ref"]), depth)
    if "type" not in part and (choices := part.get("anyOf") or part.get("oneOf") or part.get("allOf")):
        columns = [_column(root, each, depth) for each in choices if each != {"type": "null"}]
        return columns[0] if len(set(columns)) == 1 else _JSON_TEXT
    values = [part["const"]] if "const" in part else part.get("enum", [])
    named = part.get("type") or [_JSON_TYPES.get(type(value), "") for value in values]
    types = ({named} if isinstance(named, str) else set(named)) - {"null"}
    if types == {"array"} and "prefixItems" not in part:
        item = _column(root, part.get("items"), depth + 1)
        return _Column(pa.list_(item.type), lambda items: list(map(item.stored, items)))
    if types == {"object"} and part.get("properties"):
        inner = {name: _column(root, each, depth + 1) for name, each in part["properties"].items()}
        return _Column(
            pa.struct({name: column.type for name, column in inner.items()}),
            lambda fields: {name: column.stored(fields.get(name)) for name, column in inner.items()},
        )
    types = {"number"} if types == {"integer", "number"} else types
    return _SCALARS.get(types.pop(), _JSON_TEXT) if len(types) == 1 else _JSON_TEXT


class ReplySchema:
    """A schema that `read_schema` has accepted. The caption is required, whether it says so or not."""

    def __init__(self, schema: Schema) -> None:
        required = list(dict.fromkeys(["caption", *schema.get("required", [])]))
        self.content: Schema = {**schema, "type": "object", "required": required}
        self._validator = validator_for(schema, Draft202012Validator)(self.content, registry=Registry())
        self._fields = {name: _column(schema, part) for name, part in schema["properties"].items()}

    @property
    def columns(self) -> list[pa.Field]:
        """A fallback's keywords must not stand beside the first model's scores, so those are declared too."""
        own = [pa.field(name, each.type) for name, each in self._fields.items() if name not in ("caption", "keywords")]
        return [KEYWORDS, KEYWORD_SCORES, *own] if "keywords" in self._fields else own

    def closed(self) -> Schema:
        """A copy for the model to follow. A field that the schema does not name would have no column."""
        schema = json.loads(json.dumps(self.content))
        if not any("allOf" in part for part in subschemas(schema)):  # Its parts may each name some of the fields.
            for part in subschemas(schema):
                if "properties" in part:
                    part.setdefault("additionalProperties", False)
        return schema

    def asking(self, prompt: str, misfit: str | None = None) -> str:
        """A server may ignore its structured output, so the prompt has the schema too."""
        again = f"\nYour last answer did not fit: {misfit}. Keep it short." if misfit else ""
        schema = json.dumps(self.content, ensure_ascii=False)
        return f"Answer with one JSON object that fits this JSON Schema: {schema}{again}\n\n{prompt}"

    def caption_from(self, fields: dict[str, Any] | None) -> Caption:
        """Raises MisfitError."""
        if fields is None:
            raise MisfitError("it is no JSON object")
        try:
            if error := best_match(self._validator.iter_errors(fields)):
                raise MisfitError(f"at {error.json_path}, {error.message}")
            values = {name: column.stored(fields.get(name)) for name, column in self._fields.items()}
            for name, column in self._fields.items():
                pa.scalar(values[name], column.type)  # JSON has no limit on integers, and can spell half a character.
        except (ValueError, OverflowError, RecursionError) as error:
            raise MisfitError(f"a value cannot be stored ({error})") from None
        text = bare_answer(values.pop("caption") or "")
        if not any(map(str.isalnum, text)):
            raise MisfitError("its caption is empty")
        keywords = dict.fromkeys(word.strip() for word in values.pop("keywords", None) or [] if word and word.strip())
        return Caption(text, keywords=list(keywords), extra=values)
