"""The features that run the starter: against Ray's and Daft's recipes, a batch's share and a perceptual hash."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

import ray_caption
from benchmarks.breadth.contest import Case, Contest, Usage, ours, python

STARTER, _PEERS_BATCH = "siglip-fast", 8
_SAMPLES = ("astronaut", "camera", "chelsea", "coffee", "rocket")
_HASH_ALL_PAIRS = """
import glob, numpy, scipy.fft
from PIL import Image
def perceptual_hash(path):
    low = scipy.fft.dctn(numpy.asarray(Image.open(path).convert('L').resize((32, 32)), float))[:8, :8]
    return numpy.packbits(low > numpy.median(low)).view('u8')[0]
hashes = numpy.array([perceptual_hash(path) for path in glob.glob('photos/*')])
print(sum((numpy.bitwise_count(hashes ^ each) < 10).sum() for each in hashes))
"""


def write_photos(folder: Path, count: int) -> list[Path]:
    """Copies of the JPEGs in $BENCHMARK_PHOTOS, or else crops of scikit-image's photos at a web photo's size."""
    import skimage.data

    (folder / "photos").mkdir()
    paths, chance = [folder / f"photos/{number:06d}.jpg" for number in range(count)], random.Random(0)
    if given := os.environ.get("BENCHMARK_PHOTOS"):
        for path, photo in zip(paths, itertools.cycle(sorted(Path(given).glob("*.jpg")))):
            path.write_bytes(photo.read_bytes())
        return paths
    samples = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in _SAMPLES]
    for path, image in zip(paths, itertools.cycle(samples)):
        left, top = (chance.uniform(0, side / 4) for side in image.size)
        image.resize((640, 480), box=(left, top, left + image.width * 0.75, top + image.height * 0.75)).save(path)
    return paths


@contextmanager
def _caption(folder: Path, photos: int) -> Iterator[Contest]:
    write_photos(folder, photos)
    ours(folder, "caption", "photos", "-o", "warm-up", "--limit", 2)()  # It may compile.
    # Daft wants an older pyarrow, so it lies in a folder of its own.
    daft = "os.environ['PYTHONPATH'] = os.environ['BENCHMARK_DAFT'] + os.pathsep + os.environ['PYTHONPATH']; "
    daft += "sys.path.insert(0, os.environ['BENCHMARK_DAFT']); "
    start = f"import os, sys; os.environ.update(BENCHMARK_MODEL='{STARTER}', RAY_ADDRESS='local'); "
    call = "from benchmarks import captioners; captioners.{}(os.path.abspath('photos'), " + f"{_PEERS_BATCH}, False)"

    def check() -> None:
        assert len(pq.read_table(folder / "ours")["caption"].drop_null()) == photos

    yield Contest(
        ours(folder, "caption", "photos", "-o", "ours", "--show", 0, clears=["ours"]),
        {
            "Ray's recipe": python(folder, start + call.format("ray_recipe")),
            "Daft's recipe": python(folder, start + daft + call.format("daft_recipe")),
        },
        check,
    )


def _timed(call: Callable[[], object], share: float = 1) -> Callable[[], Usage]:
    def run() -> Usage:
        started = time.perf_counter()
        call()
        return Usage((time.perf_counter() - started) * share)

    return run


@contextmanager
def _one_photo(folder: Path, photos: int) -> Iterator[Contest]:
    paths, captioner = write_photos(folder, photos), ray_caption.Captioner()
    together = captioner.caption(paths)

    def check() -> None:
        pairs = zip(map(captioner.caption, paths), together, strict=True)
        assert statistics.mean(alone.text == batched.text for alone, batched in pairs) > 0.8

    singly = _timed(lambda: list(map(captioner.caption, paths)), 1 / photos)
    yield Contest(singly, {"Its share of a batch": _timed(lambda: captioner.caption(paths), 1 / photos)}, check)


@contextmanager
def _batch(folder: Path, photos: int) -> Iterator[Contest]:
    """`BatchCaptioner` runs the same code."""
    os.environ["BENCHMARK_MODEL"] = STARTER
    from torch.utils.data import DataLoader

    from benchmarks.captioners import CORES, EagerCaptioner, Photos

    paths, captioner, eager = write_photos(folder, photos), ray_caption.Captioner(), EagerCaptioner(CORES)

    def plain_loop() -> list[str]:
        batches = DataLoader(Photos(str(folder / "photos")), _PEERS_BATCH)
        return [caption for pixels in batches for caption in eager({"image": pixels.numpy()})["caption"]]

    def check() -> None:
        assert len(plain_loop()) == len(captioner.caption(paths)) == photos

    check()  # Both are now warm.
    yield Contest(_timed(lambda: captioner.caption(paths)), {"A DataLoader loop": _timed(plain_loop)}, check)


@contextmanager
def _explain(folder: Path, photos: int) -> Iterator[Contest]:
    """No tool makes such a page. The baseline only writes the same captions."""
    write_photos(folder, photos)
    own = ours(folder, "explain", "photos", "-o", "page.html", clears=["page.html"])
    own()  # It may compile.

    def check() -> None:
        assert f"{photos - 1:06d}.jpg" in (folder / "page.html").read_text()

    yield Contest(own, {"`caption`": ours(folder, "caption", "photos", "-o", "out", clears=["out"])}, check)


@contextmanager
def _extract(folder: Path, photos: int) -> Iterator[Contest]:
    """Both give float32 features of the same weights. The peer stores nothing."""
    rows = "".join(f"{path},a photo\n" for path in write_photos(folder, photos))
    (folder / "captions.csv").write_text("file_name,caption\n" + rows)
    ray_caption.prepare(folder / "captions.csv", folder / "work", min_count=1)
    own = ours(folder, "extract", "work", "--model", STARTER, clears=["work/features", "work/topics"])
    own()  # It may compile.
    loop = f"import os; os.environ['BENCHMARK_MODEL'] = '{STARTER}'; from benchmarks import captioners; "
    loop += f"captioners.feature_loop('photos', {_PEERS_BATCH})"

    def check() -> None:
        assert sum(pq.read_metadata(part).num_rows for part in folder.glob("work/features/*/part-*")) == photos

    yield Contest(own, {"A DataLoader loop": python(folder, loop)}, check)


@contextmanager
def _duplicates(folder: Path, photos: int) -> Iterator[Contest]:
    """The peer finds no cropped or mirrored copy, and compares all pairs."""
    write_photos(folder, photos)
    ours(folder, "caption", "photos", "-o", "out", "--set", "embeddings=true")()

    def check() -> None:
        assert (folder / "copies.csv").read_text().startswith(("group", "\ufeffgroup", '"group'))

    own = ours(folder, "duplicates", "out", "-o", "copies.csv", clears=["copies.csv"])
    yield Contest(own, {"A perceptual hash": python(folder, _HASH_ALL_PAIRS)}, check)


CASES = [
    Case("caption", "`caption`, with the starter", (20, 1000), "photos", _caption),
    Case("one-photo", "One photo through a warm `Captioner`", (64,), "photos", _one_photo),
    Case("batch", "A list through a warm `Captioner`", (4, 64), "photos", _batch),
    Case("explain", "`explain`", (3, 100), "photos", _explain),
    Case("extract", "`extract`", (20, 400), "photos", _extract),
    Case("duplicates", "`duplicates`", (20, 1500), "photos", _duplicates),
]
