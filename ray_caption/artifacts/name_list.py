"""The names that a `Namer` chooses from, with their text vectors. Free of torch."""

import csv
import dataclasses
import functools
import io
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from ray_caption.artifacts.backbone_files import BackboneSpec
from ray_caption.errors import DamagedFileError, InputError
from ray_caption.storage.documents import Document, fingerprint
from ray_caption.text.inflection import indefinite_article, regular_plural

BUNDLED_NAMES = Path(__file__).parents[1] / "bundled" / "names"
TABLE_FILE, SCORING_FILE, VECTORS_FILE = "names.tsv", "scoring.json", "vectors.safetensors"

_LARGEST_CODE = 127


class Name(BaseModel):
    """A row of the table: one text to match, and the name that it votes for. Rows may share a name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    plural: str
    form: Literal["count", "mass", "plural"] = "count"
    """As in "a frog", "broccoli" and "jeans"."""
    general: str = ""
    """The broader name to fall back to. Empty at the top."""
    kind: Literal["thing", "person", "place", "non-photo"] = "thing"
    level: Literal["broad", "everyday", "specific"] = "everyday"
    """As in "animal", "dog" and "beagle". A broad name is a last resort. A specific one leaves the subject to an
    everyday name above it, and is then only a keyword."""
    prompt: str = ""
    """What is matched in place of the name: a sense of it, or an obscure kind of it."""
    own: bool = False
    """Whether the user asked for it."""

    @property
    def article(self) -> str:
        """Empty where the name takes none."""
        return indefinite_article(self.name) if self.form == "count" else ""

    @property
    def phrase(self) -> str:
        return f"{self.article} {self.name}".lstrip()

    @property
    def text(self) -> str:
        """What the text encoder reads. The mean of two wordings costs twice as much, and names no more photos."""
        shown = self.prompt or self.phrase
        return shown if self.kind == "non-photo" else f"a photo of {shown}"


class Scoring(Document):
    """The constants of a `Namer`. `benchmarks/fit_names.py` chooses them."""

    scale: float
    """Turns a cosine into a logit."""
    biases: dict[str, float]
    """Added to the logit of each row that has the trait: see `NameList.traits`."""
    broad_worth: float
    """What a broad name is worth as the subject, where an everyday one is worth 1."""
    step_worth: float
    """What each step down multiplies that by, as from "bird" to "owl"."""
    non_photo_share: float
    """An image is a non-photo when those rows have more than this share of its probability."""
    hidden: list[list[float]]
    output: list[float]
    """The two layers that turn a name's signals into its probability. The last number of each row is its bias."""


class _Header(Document):
    encoder: str
    only_own: bool
    scoring: Scoring
    rows: list[Name]


@dataclasses.dataclass(frozen=True, eq=False)
class NameList:
    """Rows and their text vectors, for one text encoder.

    `rows` and `vectors` go together. `names` has each spoken name once, and a `Namer`'s indices point into it.
    """

    encoder: str
    """The SHA-256 of the backbone's weights."""
    rows: tuple[Name, ...]
    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    scoring: Scoring
    only_own: bool = False
    """Whether all but the user's names are silent rivals."""

    @classmethod
    def of(cls, encoder: str, rows: Sequence[Name], vectors: NDArray[np.float32], scoring: Scoring) -> Self:
        return cls(encoder, tuple(rows), *_quantise(vectors), scoring)

    @property
    def vectors(self) -> NDArray[np.float32]:
        """A unit vector for each row."""
        return self.codes * self.scales[:, None]

    @functools.cached_property
    def names(self) -> tuple[Name, ...]:
        """The first row of each name, which says how it is spelled."""
        first: dict[str, Name] = {}
        for row in self.rows:
            first.setdefault(row.name, row)
        return tuple(first.values())

    @functools.cached_property
    def index(self) -> dict[str, int]:
        """Each name's place in `names`."""
        return {row.name: at for at, row in enumerate(self.names)}

    def _named(self, name: str) -> Name:
        return self.names[self.index[name]]

    def lineage(self, row: Name) -> list[int]:
        """The places of a row's name and of all that is more general, in that order."""
        found = [self.index[row.name]]
        while row.general:
            found.append(self.index[row.general])
            row = self._named(row.general)
        return found

    def traits(self, row: Name) -> set[str]:
        """What makes a row likelier or rarer than its cosine says."""
        further = {"further"} if row is not self._named(row.name) else set()
        return {row.kind, row.level} | further | ({"own"} if row.own else set())

    @functools.cached_property
    def id(self) -> str:
        """Leaves the vectors out: the rows and the encoder decide them, but for each processor's own rounding."""
        return fingerprint(self._header().model_dump(exclude_defaults=True))

    def own_row(self, name: str) -> Name:
        """A user's name as a row. Its last word decides its form and plural, as ours are spelled: "basmati rice"."""
        start, space, last = name.rpartition(" ")
        known = self._by_spelling.get(last.lower())
        if known is None:
            return Name(name=name, plural=regular_plural(name), own=True)
        if last.lower() != known.name.lower():
            return Name(name=name, plural=name, form="plural", own=True)
        plural = last[0] + known.plural[1:]  # The user's capital stays.
        return Name(name=name, plural=start + space + plural, form=known.form, own=True)

    def with_own(self, names: Sequence[str], vectors: NDArray[np.float32], only: bool = False) -> Self:
        """This list and the user's names, each with the vector of its `own_row`. Ours keep their places in `names`.

        Where we have the name already, ours becomes the user's, so that "dog" still gets the votes of the breeds.
        """
        new_rows, new_places, adopted = [], [], dict[str, str]()
        obscure = {row.prompt.lower(): at for at, row in enumerate(self.rows) if row is not self._named(row.name)}
        replaced = set()
        for place, name in enumerate(names):
            if known := self._by_spelling.get(name.lower()):
                adopted.setdefault(known.name, name if name.lower() == known.name.lower() else known.name)
                continue
            row = self.own_row(name)
            if (twin := obscure.get(row.phrase.lower())) is not None:  # Two rows of one text would split its votes.
                replaced.add(twin)
                row = row.model_copy(update={"general": self.rows[twin].name, "kind": self.rows[twin].kind})
            new_rows.append(row)
            new_places.append(place)
        kept = [at for at in range(len(self.rows)) if at not in replaced]
        codes, scales = _quantise(vectors[new_places])
        return dataclasses.replace(
            self,
            rows=tuple(_adopt(row, adopted) for row in [*(self.rows[at] for at in kept), *new_rows]),
            codes=np.concatenate([self.codes[kept], codes]),
            scales=np.concatenate([self.scales[kept], scales]),
            only_own=only,
        )

    @functools.cached_property
    def _by_spelling(self) -> dict[str, Name]:
        return {row.plural.lower(): row for row in self.names} | {row.name.lower(): row for row in self.names}

    def _header(self) -> _Header:
        return _Header(encoder=self.encoder, only_own=self.only_own, scoring=self.scoring, rows=list(self.rows))

    def to_bytes(self) -> bytes:
        """One safetensors file. The table is in it as the compressed bytes of a JSON document."""
        header = np.frombuffer(zlib.compress(self._header().to_bytes()), np.uint8)
        return safetensors.numpy.save({"header": header, "codes": self.codes, "scales": self.scales})

    @classmethod
    def from_bytes(cls, data: bytes, path: str = "A list of names") -> Self:
        try:
            tensors = safetensors.numpy.load(data)
            header = _Header.from_bytes(zlib.decompress(tensors["header"].tobytes()), path)
            codes, scales = tensors["codes"], tensors["scales"]
        except (safetensors.SafetensorError, zlib.error, KeyError) as error:
            raise DamagedFileError(f"{path} is damaged: {error}. Copy it again.") from None
        if not len(header.rows) == len(codes) == len(scales):
            raise DamagedFileError(f"{path} is damaged: its names and vectors differ in number. Copy it again.")
        _check_generals(header.rows, path)
        return cls(header.encoder, tuple(header.rows), codes, scales, header.scoring, header.only_own)


def _adopt(row: Name, spellings: dict[str, str]) -> Name:
    """The row, after the user has listed some of our names, perhaps with other capitals."""
    changes: dict[str, object] = {}
    if row.name in spellings:
        changes |= {"name": spellings[row.name], "own": True, "level": "everyday"}
    if row.general in spellings:
        changes |= {"general": spellings[row.general]}
    return row.model_copy(update=changes) if changes else row


def _quantise(vectors: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """int8 codes, and the scale that makes each row a unit vector."""
    codes = np.rint(vectors * (_LARGEST_CODE / np.abs(vectors).max(axis=1, keepdims=True)))
    return codes.astype(np.int8), (1 / np.linalg.norm(codes, axis=1)).astype(np.float32)


def parse_table(text: str, path: str) -> list[Name]:
    """Tab-separated rows under a line of column names. Empty cells at a row's end may be left out."""
    table = csv.DictReader(io.StringIO(text), delimiter="\t", quoting=csv.QUOTE_NONE, restkey="extra cells")
    try:
        rows = [Name.model_validate({column: cell for column, cell in row.items() if cell}) for row in table]
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}, line {table.line_num}: {problem['loc'][0]}: {problem['msg']}.") from None
    if not rows:
        raise InputError(f"{path} has no names. It needs a line of column names, and then a line for each name.")
    _check_generals(rows, path)
    return rows


def _check_generals(rows: Sequence[Name], path: str) -> None:
    """A general name stands above its kinds, which also rules out circles."""
    seen = {""}
    for row in rows:
        if row.general not in seen:
            raise InputError(f"In {path}, {row.name!r} falls back to {row.general!r}, which no earlier row names.")
        seen.add(row.name)


def bundled_names(backbone: BackboneSpec) -> NameList | None:
    """Our names, if their vectors are this backbone's. The size of its images does not matter."""
    names = _bundled()
    return names if names.encoder == backbone.sha256 else None


@functools.cache
def _bundled() -> NameList:
    path = BUNDLED_NAMES / VECTORS_FILE
    return NameList.from_bytes(path.read_bytes(), str(path))
