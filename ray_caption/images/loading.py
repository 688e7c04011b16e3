"""From planned items to blocks of pixels, and from those to a model's columns. A bad image only marks its own row."""

import errno
import time
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.errors import DamagedFileError, TemporaryError
from ray_caption.images.decoding import TooManyPixelsError
from ray_caption.images.decoding_process import DecodingCrashedError, DecodingProcess, decoding_process
from ray_caption.images.formats import DecodeOptions, ImageFormat
from ray_caption.sources.containers.index import content_version
from ray_caption.sources.downloads import HostError, PrivateAddressError
from ray_caption.sources.reading import PLANNED, as_items, read_items
from ray_caption.sources.uris import MEMBER_SCHEMES
from ray_caption.storage.filesystem import FileTooLargeError, NoCredentialsError
from ray_caption.storage.tables import CHECKSUM, STAMP, ErrorKind

Images = NDArray[np.uint8] | list[bytes]
"""A batch of decoded images: pixels of the shape (images, size, size, 3), or JPEGs."""
READ_SECONDS, DECODE_SECONDS = "_read_seconds", "_decode_seconds"
"""Columns of a block: its wait for storage and its time in the decoder, per image."""


def load_blocks(
    items: pa.Table, options: DecodeOptions, settings: BatchSettings, rows_each: int, urls: UrlSettings | None = None
) -> Iterator[pa.Table]:
    """Read and decode. Adds `_image`, `error`, `error_kind`, CHECKSUM, and the `source_version` that was read."""
    decoder = decoding_process(options, settings.decode_seconds)
    contents = read_items(items, settings.reads_in_flight, settings.max_bytes, urls)
    unchecked_members = _unchecked_members(items)
    # Failed rows get blank pixels, so that a retried task cuts its blocks at the same rows.
    blank = b"" if options.jpeg_quality else bytes(options.size**2 * 3)
    for start in range(0, len(items), rows_each):
        block = items.slice(start, rows_each)
        block = block.select([name for name in block.column_names if name == "uri" or name not in PLANNED.names])
        stamps = block[STAMP].to_pylist() if STAMP in block.column_names else [None] * len(block)
        images, outcomes = [], []
        started, waited = time.monotonic(), 0.0
        for stamp in stamps:
            asked = time.monotonic()
            (data, version), is_unchecked_member = next(contents), next(unchecked_members)
            waited += time.monotonic() - asked
            decoded = _decode(data, decoder) if isinstance(data, bytes) else read_failure(data)
            kind, error = (None, None) if isinstance(decoded, bytes) else decoded
            images.append(decoded if isinstance(decoded, bytes) else blank)
            # A failure without a version replaces no caption, and is tried again once a listing has a version.
            if kind == ErrorKind.MISSING or (kind and is_unchecked_member):
                version = None
            # Only a local file has a stamp. Any other photo's version follows its content already.
            checksum = content_version(data) if isinstance(data, bytes) and stamp is not None and not kind else None
            outcomes.append((version, kind, error and error.encode(errors="backslashreplace").decode(), checksum))
        names = ("source_version", "error_kind", "error", CHECKSUM)
        for name, values in zip(names, zip(*outcomes, strict=True), strict=True):
            block = block.append_column(name, pa.array(values, pa.string()))
        for name, seconds in {READ_SECONDS: waited, DECODE_SECONDS: time.monotonic() - started - waited}.items():
            block = block.append_column(name, pa.repeat(seconds / len(block), len(block)))
        yield block.append_column("_image", pa.array(images, pa.binary(len(blank)) if blank else pa.large_binary()))


def load_pixels(
    uris: Sequence[str], image_format: ImageFormat, urls: UrlSettings | None = None
) -> tuple[NDArray[np.uint8], list[str]]:
    """Some images at once: the pixels of the readable ones, and a sentence for each of the others."""
    settings, items = BatchSettings(), as_items(uris)
    options = image_format.decode_options(settings.max_pixels)
    (block,) = load_blocks(items, options, settings, len(items), urls)
    uris = block["uri"].to_pylist()  # Without their signatures
    errors = [f"{uri}: {error}" for uri, error in zip(uris, block["error"].to_pylist(), strict=True) if error]
    kinds = block["error_kind"].to_pylist()
    if ErrorKind.UNREACHABLE in kinds:
        raise TemporaryError(f"Storage did not answer for {uris[kinds.index(ErrorKind.UNREACHABLE)]}. Run it again.")
    return _stacked(block["_image"].filter(block["error"].is_null()).to_pylist(), options.size), errors


def images_of(block: pa.Table, rows: NDArray[np.intp], options: DecodeOptions) -> Images:
    """Those of some rows, in order. The pixels of a whole block are not copied, and cannot be written to."""
    column = block["_image"]
    if options.jpeg_quality or len(rows) < len(block) or column.num_chunks > 1:
        return as_batch([column[row].as_buffer() for row in rows], options)
    squares = column.chunk(0)
    _, data = squares.buffers()
    width = squares.type.byte_width
    pixels = np.frombuffer(data, np.uint8, count=len(squares) * width, offset=squares.offset * width)
    return pixels.reshape(-1, options.size, options.size, 3)


def as_batch(images: Sequence[bytes | pa.Buffer], options: DecodeOptions) -> Images:
    return list(map(bytes, images)) if options.jpeg_quality else _stacked(images, options.size)


def _stacked(squares: Sequence[bytes | pa.Buffer], size: int) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray().join(squares), np.uint8).reshape(-1, size, size, 3)


def _unchecked_members(items: pa.Table) -> Iterator[bool]:
    """Whether each is a member that was listed without a version, so that its container may be damaged."""
    for uri, version in zip(items["uri"].to_pylist(), items["source_version"].to_pylist(), strict=True):
        yield version is None and uri.startswith(MEMBER_SCHEMES)


def read_failure(error: OSError | DamagedFileError) -> tuple[ErrorKind, str]:
    if isinstance(error, DamagedFileError):
        return ErrorKind.CORRUPT, str(error)
    kind = ErrorKind.UNREACHABLE
    if isinstance(error, FileTooLargeError):
        kind = ErrorKind.TOO_LARGE
    elif isinstance(error, HostError):
        kind = ErrorKind.HOST_FAILED
    elif isinstance(error, PrivateAddressError):
        kind = ErrorKind.PRIVATE_URL
    elif isinstance(error, PermissionError) and not isinstance(error, NoCredentialsError):
        kind = ErrorKind.DENIED
    elif isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) or error.errno in (
        errno.ELOOP,
        errno.ENAMETOOLONG,
    ):
        kind = ErrorKind.MISSING
    return kind, f"Cannot read it: {error.strerror or error}."


def _decode(data: bytes, decoder: DecodingProcess) -> bytes | tuple[ErrorKind, str]:
    try:
        return decoder.decode(data)
    except (ValueError, TimeoutError, MemoryError, DecodingCrashedError) as error:
        kinds = {
            TooManyPixelsError: ErrorKind.TOO_LARGE,
            MemoryError: ErrorKind.OUT_OF_MEMORY,
            TimeoutError: ErrorKind.DECODER_TIMEOUT,
            DecodingCrashedError: ErrorKind.DECODER_CRASHED,
        }
        return kinds.get(type(error), ErrorKind.CORRUPT), f"Cannot decode it: {str(error).rstrip('.')}."
