"""The one spelling of each image's `uri`, and the way back from it. docs/formats.md lists the forms."""

import os
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.storage import files

RAW_SUFFIXES = frozenset(
    {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".rwl", ".pef", ".srw", ".mrw"}
)
IMAGE_SUFFIXES = RAW_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"}
    | {".tif", ".tiff", ".bmp", ".jp2", ".ppm", ".pgm", ".jxl"}
)
MEMBER_SCHEMES = ("tar://", "zip://", "parquet://")


class Address(NamedTuple):
    """Where the bytes of a `uri` are."""

    path: str
    kind: str = "file"
    """`file`, `url`, or the kind of container at `path`: `tar`, `zip` or `parquet`."""
    member: str = ""


def is_image_name(path: str) -> bool:
    # macOS leaves a `._NAME` of metadata beside each file that it copies.
    return files.suffix(path) in IMAGE_SUFFIXES and not files.name(path).startswith("._")


def file_uri(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:  # Parquet's strings must be UTF-8, and a file's name need not be.
        return "file://" + quote(os.fsencode(path))
    return path


def member_uri(kind: str, member: str, path: str) -> str:
    return f"{kind}://{quote(member, errors='surrogateescape')}::{file_uri(path)}"


def is_member(uris: pa.Array) -> pa.Array:
    """For each `uri`, whether it lies inside a container."""
    return pc.match_substring_regex(uris, f"^({'|'.join(MEMBER_SCHEMES)})")


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def parse_uri(uri: str) -> Address:
    if is_url(uri):
        return Address(uri, "url")
    if uri.startswith(MEMBER_SCHEMES):
        kind, _, rest = uri.partition("://")
        member, _, container = rest.partition("::")
        return Address(parse_uri(container).path, kind, unquote(member, errors="surrogateescape"))
    if uri.startswith("file://"):
        return Address(unquote(uri.removeprefix("file://"), errors="surrogateescape"))
    return Address(uri)


def image_name(uri: str) -> str:
    address = parse_uri(uri)
    if address.kind == "url":
        return unquote(files.name(uri.partition("?")[0].rstrip("/")))
    return files.name(address.member or address.path)


def split_paths(paths: pa.Array) -> tuple[pa.Array, pa.Array]:
    """What lies before and after each last slash. A slash is first put before each path, so that all have one."""
    halves = pc.split_pattern(pc.binary_join_element_wise("", paths, "/"), "/", max_splits=1, reverse=True)
    return pc.list_element(halves, 0), pc.list_element(halves, 1)


def image_names(uris: pa.ChunkedArray) -> pa.Array:
    """`image_name` for a column. A byte that is not UTF-8 is escaped."""
    uris = uris.combine_chunks()
    _, names = split_paths(uris)
    is_plain = pc.or_(pc.starts_with(uris, "/"), pc.match_substring_regex(uris, r"^(https?|s3|gs|az)://[^?%]*[^?%/]$"))
    others = [image_name(uri).encode(errors="backslashreplace") for uri in uris.filter(pc.invert(is_plain)).to_pylist()]
    return pc.replace_with_mask(names, pc.invert(is_plain), pa.array(others, pa.string())) if others else names
