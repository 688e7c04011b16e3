"""Reading a job file, and `--set` on top of it."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import yaml

from ray_caption.config.parsing import parse
from ray_caption.config.settings import Job
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.text_files import read_text

MAX_JOB_BYTES, MAX_JOB_VALUES = 2**20, 200_000
_TYPED = "request_options"
"""No setting interprets the values in it, so its numbers and booleans are read as JSON reads them."""
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?")


def _plain(node: yaml.Node, where: str, counter: Iterator[int], typed: bool) -> Any:
    """Scalars stay text, for the settings to interpret. YAML would make False of `no`, and 8 of `010`."""
    if next(counter) > MAX_JOB_VALUES:  # A few aliases can stand for billions.
        raise InputError(f"{where} stands for more than {MAX_JOB_VALUES:,} values, which is the limit.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, where, counter, typed) for item in node.value]
    if typed and isinstance(node, yaml.ScalarNode) and not node.style and _JSON_SCALAR.fullmatch(node.value.lower()):
        return json.loads(node.value.lower())
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}, line {key.start_mark.line + 1}, has a list or a section in place of a name.")
        if str(key.value) in mapping:
            raise InputError(f"{where}, line {key.start_mark.line + 1}, gives {key.value} a second time. Keep one.")
        mapping[str(key.value)] = _plain(value, where, counter, typed or key.value == _TYPED)
    return mapping


def _read_yaml(text: str, where: str, typed: bool = False) -> Any:
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        return node and _plain(node, where, itertools.count(), typed)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise InputError(f"{where} is not valid YAML.") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is text, `null`, a list in brackets, or `request_options` in braces."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes key=value, not {text!r}.")
    typed = key.strip().endswith(_TYPED)
    is_yaml = typed or value == "null" or (value.startswith("[") and value.endswith("]"))
    return key.strip(), _read_yaml(value, f"--set {key}", typed) if is_yaml else value


def load_job(path: files.PathLike | None, overrides: Mapping[str, Any], sections: Collection[str] | None = None) -> Job:
    """The job file's settings under the overrides, whose keys are dotted. With `sections`, the rest goes unread."""
    values: dict[str, Any] = {}
    if path is not None:
        info = files.stat(files.resolve(path))
        if info is None:
            raise InputError(f"The job file {path} does not exist.")
        if info.size > MAX_JOB_BYTES:
            raise InputError(f"{path} has {info.size:,} bytes; the limit for a job file is {MAX_JOB_BYTES:,}.")
        content = _read_yaml(read_text(files.resolve(path)), str(path))
        if not isinstance(content, dict):
            raise InputError(f"{path} is not a job file: it needs sections such as train: or caption:.")
        unread = set() if sections is None else Job.model_fields.keys() - set(sections)
        # A section with nothing under it still asks for its stage.
        values = {key: {} if value is None and key != "workdir" else value for key, value in content.items()}
        values = {key: value for key, value in values.items() if key not in unread}
    for key, value in overrides.items():
        section, dot, name = key.partition(".")
        if not dot:
            values[key] = value
        elif isinstance(values.setdefault(section, {}), dict):
            values[section][name] = value
    return parse(Job, values)
