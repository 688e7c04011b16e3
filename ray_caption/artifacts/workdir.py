"""The layout of a work folder, and the documents that describe its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from ray_caption.artifacts import migrations
from ray_caption.artifacts.backbone_files import BackboneSpec
from ray_caption.artifacts.model_folder import Ancestor, ExtractorSpec, ModelDescription, StoredModel
from ray_caption.artifacts.name_list import NameList
from ray_caption.config.job_plan import CORPUS_FILE
from ray_caption.datasets.corpus import CorpusImage
from ray_caption.errors import InputError
from ray_caption.storage import files, tables
from ray_caption.storage.documents import Document, fingerprint
from ray_caption.storage.tables import PartTable, read_parquet

_CORPUS_GROUP_ROWS = 65_536


class Words(Document):
    """The vocabulary of a corpus."""

    MIGRATIONS = migrations.VOCABULARY

    min_count: int
    words: list[str]
    nouns: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    names: list[str] = []  # noqa: RUF012
    """The words and phrases that keep their capitals."""
    teachers: list[str] = []  # noqa: RUF012
    """The models that wrote some or all of the corpus's captions."""


class FeatureSet(Document):
    """Describes the stored grids of one backbone."""

    MIGRATIONS = migrations.FEATURES

    backbone: BackboneSpec
    precision: Literal["float16", "bfloat16", "int8"] = "float16"
    """What the grids are good to. A CPU's float32 and a GPU's float16 both qualify."""

    @property
    def id(self) -> str:
        return fingerprint(self.backbone.identity(), self.precision)


class TopicSet(Document):
    """Describes the stored topics of one extractor."""

    MIGRATIONS = migrations.TOPICS

    features: str
    extractor: ExtractorSpec = ExtractorSpec()
    words: list[str]
    scores: dict[str, dict[str, float]]
    lender: Ancestor | None = None
    """The model whose extractor was used as it is."""
    swaps: list[str] = []  # noqa: RUF012
    """The runs of `extract` that had found swapped photos by the time that these topics were made."""


class _Latest(Document):
    fingerprint: str


Kind = Literal["features", "topics"]


@dataclass(frozen=True)
class WorkDir:
    """A work folder. It knows where the corpus, the features, the topics and the runs are."""

    path: str

    @classmethod
    def open(cls, path: files.PathLike) -> "WorkDir":
        workdir = cls(files.resolve(path))
        if files.stat(workdir.corpus_path) is None:
            raise InputError(f"{path} is not a work folder. Make it with: ray-caption prepare DATASET -o {path}")
        return workdir

    @property
    def corpus_path(self) -> str:
        return files.join(self.path, CORPUS_FILE)

    @property
    def vocabulary_path(self) -> str:
        return files.join(self.path, "vocabulary.json")

    def corpus(self) -> list[CorpusImage]:
        return [CorpusImage(**row) for row in read_parquet(self.corpus_path, tables.CORPUS.names).to_pylist()]

    def save_corpus(self, corpus: Sequence[CorpusImage], words: Words) -> None:
        """Whatever could fail to encode does so before either file is replaced."""

        def rows(start: int) -> pa.Table:
            images = corpus[start : start + _CORPUS_GROUP_ROWS]
            columns = {name: [getattr(image, name) for image in images] for name in tables.CORPUS.names}
            return pa.table(columns, schema=tables.CORPUS)

        try:
            vocabulary, groups = words.to_bytes(), map(rows, range(0, len(corpus), _CORPUS_GROUP_ROWS))
            tables.write_parquet_pieces(self.corpus_path, tables.CORPUS, groups)
        except UnicodeError as error:
            raise InputError(f"A name or a caption is not valid Unicode: {error}. Rename or mend it.") from None
        files.write_bytes(self.vocabulary_path, vocabulary)

    def check_corpus_is_ours(self) -> None:
        """Before `prepare` replaces the two files."""
        foreign = self.corpus_path if files.stat(self.corpus_path) and not tables.is_ours(self.corpus_path) else None
        try:
            Words.find(self.vocabulary_path)
        except InputError:
            foreign = self.vocabulary_path
        if foreign:
            raise InputError(f"{foreign} was not written by ray-caption. Use another folder, or `overwrite=True`.")

    def vocabulary(self) -> Words:
        return Words.load(self.vocabulary_path)

    def features(self, set_id: str) -> PartTable:
        # Small row groups are the unit that training shuffles and reads.
        folder = files.join(self.path, "features", set_id)
        return PartTable(folder, tables.FEATURES, rows_per_part=1024, rows_per_group=32)

    def topics(self, set_id: str) -> PartTable:
        return PartTable(files.join(self.path, "topics", set_id), tables.TOPICS)

    def description_path(self, kind: Kind, set_id: str) -> str:
        return files.join(self.path, kind, set_id, f"_{kind}.json")

    def backbone(self, features_id: str) -> BackboneSpec:
        return FeatureSet.load(self.description_path("features", features_id)).backbone

    def calibration_path(self, features_id: str) -> str:
        """Only an int8 feature set has this file."""
        return files.join(self.features(features_id).folder, "_calibration.safetensors")

    def extractor_path(self, topics_id: str) -> str:
        return files.join(self.topics(topics_id).folder, "_extractor.safetensors")

    def names_path(self, topics_id: str) -> str:
        """Only a topic set with the source `names` has this file."""
        return files.join(self.topics(topics_id).folder, "_names.safetensors")

    def name_list(self, topics_id: str) -> NameList | None:
        path = self.names_path(topics_id)
        return NameList.from_bytes(files.read_bytes(path), path) if files.stat(path) else None

    def borrowed_topics_id(self, features_id: str, model_id: str) -> str:
        return fingerprint(features_id, model_id)

    def borrow_extractor(self, features_id: str, model: StoredModel, name: str) -> str:
        """Begin a topic set that a trained model's extractor will fill. Returns its id."""
        topics_id, described = self.borrowed_topics_id(features_id, model.id), model.description
        files.write_bytes(self.extractor_path(topics_id), model.part("extractor.") or b"")
        if model.name_list:
            files.write_bytes(self.names_path(topics_id), model.name_list.to_bytes())
        topic_set = TopicSet(
            features=features_id,
            extractor=described.extractor,
            words=described.topic_words,
            scores={},
            lender=described.as_ancestor(name, model.id),
        )
        topic_set.save(self.description_path("topics", topics_id))
        return topics_id

    def check_model_reads(self, features_id: str, model: ModelDescription, name: str) -> None:
        if model.backbone.id != self.backbone(features_id).id:
            raise InputError(
                f"The model {name} reads grids of {model.backbone.describe()}. "
                f"First run: ray-caption extract {self.path} --model {name}"
            )

    def run_folder(self, name: str) -> str:
        return files.join(self.path, "runs", name)

    def latest(self, kind: Kind) -> str | None:
        """The set that its stage last finished, which later stages use."""
        pointer = _Latest.find(files.join(self.path, kind, "latest.json"))
        return pointer.fingerprint if pointer else None

    def require_latest(self, kind: Kind, start_from: str | None = None) -> str:
        set_id = self.latest(kind)
        if set_id:
            return set_id
        if self.latest("features"):
            raise InputError(f"{self.path} has no topics yet. First run: ray-caption topics {self.path}")
        flag = f" --model {start_from}" if start_from else ""
        raise InputError(f"{self.path} has no image features yet. First run: ray-caption extract {self.path}{flag}")

    def set_latest(self, kind: Kind, set_id: str) -> None:
        _Latest(fingerprint=set_id).save(files.join(self.path, kind, "latest.json"))
