"""What counts as a photo in a folder. Every command goes by these rules."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ray_caption.sources.uris import RAW_SUFFIXES, is_image_name
from ray_caption.storage import files

# The thumbnails, trash and snapshots of Synology, QNAP, NetApp, Windows, macOS, Linux desktops, Jupyter and git.
_JUNK_FOLDER = re.compile(
    r"(?:^|/)(@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|\.@__thumb|\.snapshots?|\$RECYCLE\.BIN|__MACOSX"
    r"|System Volume Information|\.AppleDouble|\.Trash(?:es|-\d+)?|\.thumbnails|lost\+found|\.ipynb_checkpoints|\.git)"
    r"(?:/|$)",
    re.IGNORECASE,
)
_NOT_A_PHOTO = re.compile(r"[._].*|license|licence|readme|copying|notice|authors|makefile|dockerfile|icon\r", re.I)


@dataclass
class Skipped:
    """What was passed over, counted by reason, with an example of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, example: str, count: int = 1) -> None:
        if count:
            self.counts[reason] += count
            self.examples.setdefault(reason, example)

    def update(self, other: "Skipped") -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)

    def describe(self, most: int = 8) -> str:
        return "; ".join(
            f"{n:,} {reason}, such as {self.examples[reason]}" for reason, n in self.counts.most_common(most)
        )


def junk_folder(path: str, root: str) -> str | None:
    """The name of the thumbnail or trash folder that the path lies in, below the folder that the user named."""
    match = _JUNK_FOLDER.search(path.removeprefix(root))
    return match[1] if match else None


def may_be_image(path: str) -> bool:
    """Stores that name files by a hash leave out the suffix, so such files are tried too."""
    return is_image_name(path) or not (files.suffix(path) or _NOT_A_PHOTO.fullmatch(files.name(path)))


def without_raw_twins(photos: Iterable[str]) -> list[str]:
    """A camera may save a shot as both `1.JPG` and `1.CR2`. What names it as `1` then means the first."""
    stems = {photo: posixpath.splitext(photo)[0] for photo in photos}
    developed = {stem for photo, stem in stems.items() if files.suffix(photo) not in RAW_SUFFIXES}
    return [photo for photo, stem in stems.items() if files.suffix(photo) not in RAW_SUFFIXES or stem not in developed]


def files_under(folder: str, depth: int | None = None) -> Iterator[str]:
    """The files that can be listed, less those in junk folders."""
    found = files.walk(folder, lambda path, error: None, depth)
    return (info.path for info in found if not junk_folder(info.path, folder))
