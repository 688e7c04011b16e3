"""Decoding a 12-megapixel JPEG, beside Pillow's plain open and resize.

python -m benchmarks.decoding PHOTOS
"""

import argparse
import io
import itertools
import timeit
from pathlib import Path

from PIL import Image

from benchmarks.pairs import print_ratio, take_turns
from ray_caption.images.decoding import decode_image
from ray_caption.images.formats import DecodeOptions

TILE, ACROSS = (576, 432), 7


def mosaic(photos: Path) -> bytes:
    """4032 x 3024 pixels of small photos. That is more detail than a camera gives, which favours the plain way."""
    image, tiles = Image.new("RGB", (ACROSS * TILE[0], ACROSS * TILE[1])), itertools.cycle(sorted(photos.glob("*.jpg")))
    for column, row in itertools.product(range(ACROSS), repeat=2):
        image.paste(Image.open(next(tiles)).resize(TILE), (column * TILE[0], row * TILE[1]))
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    data = mosaic(parser.parse_args().photos)
    print(f"The file has {len(data) / 1e6:.1f} MB")
    ways = {
        "ours": lambda: decode_image(data, DecodeOptions(224, "bicubic", 10**9)),
        "plain": lambda: Image.open(io.BytesIO(data)).resize((224, 224), Image.Resampling.BICUBIC).tobytes(),
    }
    rates = {name: lambda way=way: 5 / timeit.timeit(way, number=5) for name, way in ways.items()}
    print_ratio(take_turns(rates, 7, "images/s"), *ways)


if __name__ == "__main__":
    main()
