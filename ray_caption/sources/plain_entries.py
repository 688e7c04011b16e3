"""The `uri`s of a list's ordinary entries, a column at a time. Any other entry needs a closer look in Python."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.sources.uris import split_paths
from ray_caption.storage.text_columns import bytes_of

_FIELD = r"(?:v|w|h|q|id|width|height|size|fit|crop|auto|format|quality|version)=[\w.-]*"
_URL = rf"^https?://[\w.:-]+/[\w./%+=()!-]*(?:\?{_FIELD}(?:&{_FIELD})*)?$"
"""One URL that holds no secret, unless it has the start of a JSON Web Token."""
_PATH = r"^(?:(?:s3|gs|az)://|/)?[\w.][^\x00-\x1f,;|:]*\w$"
"""One file, with nothing around it to trim."""


def plain_uris(cells: pa.Array, spell: Callable[[str], str | None]) -> pa.Array:
    """What `spell` gives for each of the ordinary cells. The others are null."""
    is_url = pc.match_substring_regex(cells, _URL)
    if is_url.true_count and b"/eyJ" in bytes_of(cells.cast(pa.large_string())).tobytes():
        is_url = pc.and_not(is_url, pc.match_substring_regex(cells, "/eyJ"))
    if is_url.true_count == len(cells):
        return cells
    is_path = pc.match_substring_regex(cells, _PATH).fill_null(False)
    if is_path.true_count == len(cells):
        return _spelled_paths(cells, spell)
    return pc.replace_with_mask(pc.if_else(is_url, cells, None), is_path, _spelled_paths(cells.filter(is_path), spell))


def _spelled_paths(paths: pa.Array, spell: Callable[[str], str | None]) -> pa.Array:
    """Spelling changes only a path's folder, so each folder is spelled once."""
    folders, names = split_paths(paths)
    folders = folders.dictionary_encode()
    samples = [f"{folder}/x"[1:] for folder in folders.dictionary.to_pylist()]
    spelled = [spell(path) or "" for path in samples]
    if spelled == samples:
        return paths
    # Under a folder whose real name is not UTF-8, the file's name is escaped too.
    starts = pa.array([None if uri.startswith("file://") else uri.removesuffix("x") for uri in spelled], pa.string())
    return pc.binary_join_element_wise(starts.take(folders.indices), names, "")
