"""Every setting, explained once, and the job file that holds them."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from ray_caption.errors import InputError

DEFAULT_BACKBONE = "timm/resnet50.a1_in1k"


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, lt=1)]
Split = Literal["train", "val", "test"]
FloatPrecision = Literal["auto", "float32", "bfloat16", "float16"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def given(self) -> dict[str, Any]:
        """The settings that someone chose, without the defaults."""
        return self.model_dump(exclude_unset=True)


class PrepareSettings(Section):
    datasets: Locations = []
    """Annotation files, or folders that hold them."""
    images: Location | None = None
    """Where the photos are, when they are not beside the annotations."""
    min_count: PositiveInt = 5
    """Uses in the training split that a word needs to enter the vocabulary."""
    val_share: Share = 0.1
    """For a dataset without splits, the share of images kept for validation."""
    test_share: Share = 0.1
    """For a dataset without splits, the share of images kept for testing."""


class BatchSettings(Section):
    """What `extract` and `caption` share. None of it changes a caption or a grid."""

    workers: PositiveInt | None = None
    """Model actors. Default: one a GPU, else one a core."""
    batch_size: PositiveInt | None = None
    """Images that an actor takes at once. Default: fitted to the device."""
    compile: bool = False
    """On a GPU, run the backbone through `torch.compile`, which slows the start."""
    reads_in_flight: Annotated[int, Field(ge=1, le=256)] = 32
    """Reads that each loading task keeps waiting on storage."""
    commit_seconds: Annotated[float, Field(ge=0)] = 30
    """Time between commits: the most finished work that a killed job loses."""
    retry_failed: bool = False
    """Also retry the images that failed for a lasting reason."""
    max_failed_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Stop when more than this share has failed, once 100 images have been tried."""
    max_pixels: PositiveInt = 300_000_000
    """An image with more pixels gets an error row without being decoded."""
    max_bytes: PositiveInt = 512 * 2**20
    """A larger file gets an error row without being read."""
    decode_seconds: PositiveFloat = 60
    """An image that takes longer to decode gets an error row."""


class ExtractSettings(BatchSettings):
    backbone: Location | None = None
    """A timm model on the Hugging Face hub, or a folder like one. Default: the last one used here, else ResNet-50."""
    model: Location | None = None
    """A model whose backbone is used, and whose topics are written in the same pass."""
    precision: FloatPrecision = "auto"
    """`auto` is float16 on a GPU and float32 on a CPU. bfloat16 is coarser, so it makes a feature set of its own."""


class TopicSettings(Section):
    words: PositiveInt = 400
    """The most topic words to choose."""
    folds: Annotated[int, Field(ge=2)] = 5
    """Each training image gets its topics from an extractor that did not see its fold."""
    epochs: PositiveInt = 2
    """Passes over the training grids; a small dataset gets more."""
    learning_rate: PositiveFloat = 4e-3
    """The peak of the extractor's one-cycle schedule."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the order of the images."""


class ModelSettings(Section):
    grid_size: PositiveInt = 512
    """g: the width of a projected grid cell."""
    embedding_size: PositiveInt = 256
    """e: the width of word and topic embeddings."""
    hidden_size: PositiveInt = 512
    """d: the width of the LSTM."""
    visual_attention_size: PositiveInt = 49
    """The width of input and of output attention."""
    topic_attention_size: PositiveInt = 64
    """The width of topic attention and of the gate's scorer (5 in the paper)."""
    topics: Annotated[int, Field(ge=1, le=20)] = 5
    """m: the topics that the decoder sees."""
    layer_norm: bool = True
    """Normalise the projected grid (the paper does not)."""
    dropout: Share = 0.3
    """On the projected grid, the embeddings and the hidden state; half as much before the output layer."""


class TrainSettings(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "default"
    """The run's folder in `WORKDIR/runs/`."""
    workers: PositiveInt | None = None
    """Data-parallel workers. Default: one a GPU, else one a core, while each gets 8 images a step."""
    epochs: PositiveInt = 8
    """The length of the learning-rate schedule."""
    patience: PositiveInt = 3
    """Stop after this many epochs without a better validation CIDEr."""
    batch_size: PositiveInt = 16
    """Images a step, over all workers, each with all its captions."""
    learning_rate: PositiveFloat = 2e-3
    """The peak of Adam's one-cycle schedule."""
    label_smoothing: Share = 0.1
    """The probability that the loss spreads over all words."""
    clip_norm: PositiveFloat = 1.0
    """The largest gradient norm."""
    max_words: PositiveInt = 30
    """Longer training captions are cut."""
    precision: FloatPrecision = "auto"
    """Of the products; weights stay float32. `auto` is 16 bits on a GPU and on a CPU with bfloat16, else float32."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the weights, the order of the images and dropout."""
    overwrite: bool = False
    """Delete the run's checkpoint and model, and start again."""


class DecodingSettings(Section):
    """What changes a caption, apart from the model."""

    beam_size: Annotated[int, Field(ge=1, le=64)] = 3
    """Captions kept alive at each step of the search."""
    max_words: PositiveInt = 20
    """The longest caption."""
    alternatives: Annotated[int, Field(ge=0)] = 0
    """Runners-up to store; fewer than `beam_size`."""


class CaptionSettings(DecodingSettings, BatchSettings):
    input: Locations = []
    """Folders, globs, images, tar shards, Parquet files or lists. Default in a job: the work folder's corpus."""
    output: Location | None = None
    """The output folder."""
    model: Location | None = None
    """A model folder or a bundled model's name. Default: the job's trained model, the output's own, or the starter."""
    precision: Literal[FloatPrecision, "int8"] = "auto"
    """`auto` is float16 on a GPU. On a CPU it is int8 for a calibrated model, else float32."""
    split: Split | None = None
    """Of a list with a `split` column, such as a corpus, only this split."""
    limit: PositiveInt | None = None
    """Only the first images of the input, for a trial."""
    check_changes: bool | None = None
    """Look up each entry of a list to see whether it changed. Default: for the first 100,000 entries."""
    prune: bool = False
    """Remove the rows of images that have vanished from the input."""
    upgrade: bool = False
    """Caption again, row by row, what another model or other decoding settings wrote."""
    overwrite: bool = False
    """Delete the output's captions first."""


class EvaluateSettings(Section):
    captions: Location | None = None
    """A caption output or a COCO results file. Default in a job: `caption.output`."""
    references: Location | None = None
    """Annotations or a work folder. Default in a job: the work folder."""
    split: Split | None = None
    """Only the references of this split. Default in a job: `caption.split`."""


class Job(Section):
    workdir: Location | None = None
    """The work folder of `prepare`, `extract`, `topics` and `train`."""
    prepare: PrepareSettings = PrepareSettings()
    extract: ExtractSettings = ExtractSettings()
    topics: TopicSettings = TopicSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    caption: CaptionSettings = CaptionSettings()
    evaluate: EvaluateSettings = EvaluateSettings()


SectionT = TypeVar("SectionT", bound=Section)


def parse(kind: type[SectionT], values: Mapping[str, Any]) -> SectionT:
    """Validate settings, and put the first problem in one sentence."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        wanted = "a section of settings is needed" if problem["type"] == "model_type" else problem["msg"].lower()
        raise InputError(f"The setting {key} cannot be {problem['input']!r}: {wanted}.")
    known = setting_names(kind)
    same_name = [name for name in known if name.rpartition(".")[2] == problem["loc"][-1]]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0)
    raise InputError(f"There is no setting {key}. Did you mean {nearest[0]}?")


def setting_names(kind: type[Section]) -> list[str]:
    names = list(kind.model_fields)
    for name, field in kind.model_fields.items():
        inner = field.annotation
        if isinstance(inner, type) and not get_args(inner) and issubclass(inner, Section):
            names += [f"{name}.{child}" for child in inner.model_fields]
    return names


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Say how stored settings differ from wanted ones, as in "beam size 3, not 5". Empty when they agree."""
    changed = [key for key in wanted if key in stored and stored[key] != wanted[key]]
    return "; ".join(f"{key.replace('_', ' ')} {stored[key]}, not {wanted[key]}" for key in changed)
