"""Telling a file that we exported from any other, by its content. Only the first kind is replaced unasked."""

import re

from ray_caption.errors import DamagedFileError, InputError
from ray_caption.storage import files
from ray_caption.storage.tables import CAPTIONS, read_schema

_TEXT_EXPORT = re.compile(
    rb'\{"uri": .*"error_kind": .*"model_id": '  # JSON Lines
    rb"|(\xef\xbb\xbf)?uri,caption,score,topics,"
    rb'|\[\n(\]|\{"image_id": .*"caption": )'  # COCO
    rb"|(?s:<!doctype html>.{0,500}<title>(Captions|What the model saw)</title>)"
    rb'|[^\n]*caption_error(,|": .*")(generated_)*caption_model_id'  # A joined table
    rb"|\Z"  # An export without rows
)


def check_replaceable(path: str) -> None:
    if files.stat(path) and not _is_export(path):
        raise InputError(f"{path} exists, and is not an earlier export. Use another name, or `overwrite=True`.")


def _is_export(path: str) -> bool:
    with files.open_read(path) as file:
        start = file.read(1 << 16)
    if not start.startswith(b"PAR1"):
        return bool(_TEXT_EXPORT.match(start))
    try:
        schema = read_schema(path)
    except DamagedFileError:
        return False
    if schema.names[-1:] and schema.names[-1].endswith("caption_model_id"):
        return True
    # An output's own part has the same columns, and the mark of its format besides.
    return schema.names[: len(CAPTIONS)] == CAPTIONS.names and not schema.metadata
