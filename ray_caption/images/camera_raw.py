"""Cameras' RAW files, through LibRaw. The camera's own preview is taken where it is large enough."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, TiffImagePlugin

_TAG = ExifTags.Base
_MARKS = {
    0: (b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"FUJIFILM", b"\0MRM"),  # Olympus, Panasonic, Fujifilm and Minolta
    4: (b"ftypcrx ",),  # This and the next two are Canon's.
    6: (b"HEAPCCDR",),
    8: (b"CR\x02\0",),
}
"""By their place in the file."""
_SENSOR_DATA = 32803
_EXIF_ORIENTATIONS = {1: 2, 2: 4, 3: 3, 4: 5, 5: 8, 6: 6, 7: 7}
"""By LibRaw's `flip`."""
_ENOUGH_FOR_A_PREVIEW = 640


def may_be_raw(data: bytes) -> bool:
    """Most RAW files are TIFFs too, of which Pillow would read only a thumbnail."""
    if any(data.startswith(marks, at) for at, marks in _MARKS.items()):
        return True
    if not data.startswith((b"II*\0", b"MM\0*")) or len(data) < 8:
        return False
    tags = first_tiff_tags(data)
    has_sensor_data = _TAG.SubIFDs in tags or tags.get(_TAG.PhotometricInterpretation) == _SENSOR_DATA
    return _TAG.DNGVersion in tags or (_TAG.Make in tags and has_sensor_data)


def first_tiff_tags(data: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    file, tags = io.BytesIO(data), TiffImagePlugin.ImageFileDirectory_v2(data[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags


def open_raw(data: bytes, wanted_side: int, check_size: Callable[[int, int], None]) -> Image.Image | None:
    """None for a file that LibRaw does not know. `check_size` sees the width and height before any decoding."""
    import rawpy

    try:
        with rawpy.imread(io.BytesIO(data)) as raw:
            preview = _preview(raw)
            if preview and max(preview.size) >= min(wanted_side, _ENOUGH_FOR_A_PREVIEW):
                return preview
            check_size(raw.sizes.raw_width, raw.sizes.raw_height)
            return Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True).squeeze())
    except rawpy.LibRawFileUnsupportedError:
        return None
    except rawpy.LibRawError:
        raise ValueError("the RAW file is cut short or damaged") from None


def _preview(raw: Any) -> Image.Image | None:
    import rawpy

    with suppress(rawpy.LibRawError, OSError):
        thumbnail = raw.extract_thumb()
        if thumbnail.format == rawpy.ThumbFormat.JPEG:
            image: Image.Image = Image.open(io.BytesIO(thumbnail.data), formats=["JPEG"])
        else:
            image = Image.fromarray(thumbnail.data)
        # A preview lies as the sensor did, and need not say so itself.
        image.getexif()[_TAG.Orientation] = _EXIF_ORIENTATIONS.get(raw.sizes.flip, 1)
        return image
    return None
