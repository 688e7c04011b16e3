"""The settings of each stage, explained once, and the job file that holds them. The decoders' are in decoders.py."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ray_caption.config.decoders import ModelSettings
from ray_caption.config.prompt_settings import PromptSettings
from ray_caption.config.section import MAX_COUNT, Count, Location, Locations, Section, Share

DEFAULT_BACKBONE = "timm/resnet50.a1_in1k"
DEFAULT_MIN_CONFIDENCE = 0.5
MAX_WORDS = 1000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

RunName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Split = Literal["train", "val", "test"]
TopicSource = Literal["fcn", "names", "rk", "knn", "truth", "file"]
FloatPrecision = Literal["auto", "float32", "bfloat16", "float16"]


class ColumnSettings(Section):
    """What `prepare` and `evaluate` share."""

    image_column: str | None = None
    """In a table of captions, the column that names the photos. Default: the one with a usual name."""
    caption_column: str | None = None
    """The column of captions. Numbered ones, such as `text_1` and `text_2`, are all read."""


class PrepareSettings(ColumnSettings):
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
    max_train_images: PositiveInt | None = None
    """Keep only this many training images, to save extraction. Common subjects are thinned, and rare ones stay."""
    only_corrections: bool = False
    """Of a caption output, take people's corrections and none of the model's captions."""
    overwrite: bool = False
    """Replace a `corpus.parquet` or `vocabulary.json` that ray-caption did not write."""


class BatchSettings(Section):
    """What `extract` and `caption` share. None of it changes a caption or a grid."""

    workers: Count | None = None
    """Model actors. Default: one per GPU, else one per core."""
    batch_size: Count | None = None
    """Images that an actor takes at once. Default: fitted to the device."""
    compile: bool = False
    """On a GPU, run the backbone through `torch.compile`, which slows the start."""
    reads_in_flight: Annotated[int, Field(ge=1, le=256)] = 32
    """Reads that each loading task keeps waiting on storage."""
    commit_seconds: Annotated[float, Field(ge=0)] = 30
    """Time between commits: about the most finished work that a killed job loses."""
    retry_failed: bool = False
    """Also retry the images that failed for a lasting reason."""
    max_failed_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Stop when over this share has failed, once 100 images have been tried. A smaller job is judged at its end."""
    max_pixels: PositiveInt = 300_000_000
    """An image with more pixels gets an error row without being decoded."""
    max_bytes: PositiveInt = 512 * 2**20
    """A larger file gets an error row without being read."""
    decode_seconds: PositiveFloat = 60
    """An image that takes longer to decode gets an error row."""


class UrlSettings(Section):
    """For the `http://` and `https://` entries of a list."""

    allow_private_urls: bool = False
    """Also fetch from private, loopback and link-local addresses. Set it only for a list that you trust."""
    reads_per_host: Annotated[int, Field(ge=1, le=MAX_COUNT)] = 32
    """The most requests that the job has open at one host. Each loading task may have at least one."""
    url_seconds: PositiveFloat = 30
    """The time that a URL's tries may take in all, without the pauses between them."""
    max_url_bytes: PositiveInt = 64 * 2**20
    """A download is broken off at this size, or at `max_bytes`, and gets an error row."""
    user_agent: Annotated[str, Field(pattern=r"^[!-~][ -~]*$")] = "ray-caption"
    """The `User-Agent` of each download. Some hosts want one that says who you are, and how to reach you."""
    skip_noai: bool = False
    """A photo that is served with `X-Robots-Tag: noai` or `noimageai` gets the error `denied`."""

    def shared_by(self, loaders: int) -> "UrlSettings":
        return self.model_copy(update={"reads_per_host": max(1, self.reads_per_host // loaders)})


class ExtractSettings(BatchSettings):
    backbone: Location | None = None
    """A timm model, DINOv2, SigLIP or ViT: a hub name or a folder. Default: the last one used here, else ResNet-50."""
    size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """The side, in pixels, that photos are squashed to. Default: the backbone's own."""
    grid: PositiveInt | None = None
    """Average the backbone's grid down to this many cells a side. Default: as it comes."""
    model: Location | None = None
    """A model whose backbone is used, and whose topics are written in the same pass."""
    precision: Literal[FloatPrecision, "int8"] = "auto"
    """`auto` is float16 on a GPU and float32 on a CPU. bfloat16 and int8 each make a feature set of their own."""


class TopicSettings(Section):
    source: TopicSource = "fcn"
    """`fcn` (multiple-instance), `names` (that, and a name to copy), `rk`, `knn`, `truth` (an upper bound), `file`."""
    file: Location | None = None
    """A table of each image's topics. It implies the source `file`."""
    model: Location | None = None
    """A model whose extractor and words are used as they are."""
    kind: Literal["nouns", "all"] = "nouns"
    """Whether topic words are object `nouns`, or `all` frequent words but function words."""
    words: PositiveInt = 400
    """The most topic words to choose."""
    word_list: Location | None = None
    """A text file of topic words, in place of choosing them."""
    keep: PositiveInt = 20
    """Topics stored an image: the most that `model.topics` can be."""
    neighbours: PositiveInt = 30
    """k, for `knn`."""
    folds: Annotated[int, Field(ge=1, le=100)] = 5
    """Each training image gets its topics from an extractor that did not see its fold. With 1, it did see it."""
    epochs: Count = 2
    """Passes over the training grids; a small dataset gets more."""
    learning_rate: PositiveFloat = 4e-3
    """The peak of the extractor's one-cycle schedule. It is lowered for grids of large values."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the order of the images."""


class TrainSettings(Section):
    name: RunName = "default"
    """The run's folder in `WORKDIR/runs/`."""
    workers: Count | None = None
    """Data-parallel workers. Default: one per GPU that gets 64 images a step, or else per 8 cores that get 8."""
    topic_set: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """The fingerprint of the topics to train on, as `status` shows it. Default: the start's, else the latest."""
    start_from: Location | None = None
    """A model folder or a bundled name. Its decoder and `model` settings are the start, and its vocabulary grows."""
    replay: Annotated[float, Field(ge=0, le=1000)] = 4
    """With `start_from`, how firmly the decoder keeps what it knew of other photos. 0 is plain fine-tuning."""
    word_vectors: Location | None = None
    """A GloVe or word2vec text file that the embeddings start from."""
    max_images: PositiveInt | None = None
    """Train on only this many of the training images, for a quick look or a cheap search."""
    balance: Annotated[float, Field(ge=0, le=1)] = 0
    """Weights rare subjects up. At 0 all images count alike, and at 1 all subjects do. Try 0.5."""
    epochs: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 8
    """On frozen features; also the length of the one-cycle schedule. With `start_from`, 0 skips to a later phase."""
    patience: PositiveInt = 3
    """Stop after this many epochs without a better validation CIDEr."""
    batch_size: Count = 16
    """Images a step, over all workers, each with all its captions."""
    learning_rate: PositiveFloat = 3.78e-3
    """The schedule's highest rate."""
    schedule: Literal["one_cycle", "constant", "decay"] = "one_cycle"
    """`one_cycle`, `constant`, or exponential `decay`."""
    half_life: PositiveFloat = 50
    """The epochs in which a decaying rate halves."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """`adam` or `rmsprop`."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """Adam's beta1 and beta2."""
    gate_warm_up: Annotated[float, Field(ge=0)] = 0.559
    """The epochs over which simNet's gate is let go from 0.5, so that both sides learn. Not with `start_from`."""
    fine_tune_epochs: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 0
    """The most epochs of a second phase, which trains the decoder and the backbone together, from pixels."""
    fine_tune_rate: PositiveFloat = 1e-5
    """The second phase's first rate, which then decays."""
    fine_tune_layers: Locations = []
    """The backbone's layers to train, such as `[layer3, layer4]`. Default: all."""
    visual_attention_first: bool = True
    """False leaves simNet's visual attention out of the first of two phases, as the paper does."""
    self_critical_epochs: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 0
    """The epochs of a last phase, which rewards the decoder's own captions by their CIDEr-D."""
    self_critical_rate: PositiveFloat = 5e-5
    """The peak of that phase's one-cycle schedule."""
    self_critical_samples: Annotated[int, Field(ge=2, le=64)] = 5
    """The captions drawn for each image. Each is compared with the others."""
    self_critical_temperature: PositiveFloat = 0.6
    """Of those draws. At 1, label smoothing puts a stray word into most of them."""
    label_smoothing: Share = 0.1
    """The probability that the loss spreads over all words."""
    clip_norm: PositiveFloat = 1.0
    """The largest gradient norm."""
    max_words: PositiveInt = 30
    """Longer training captions are cut."""
    drop_framing: bool = False
    """Learn captions without openings such as "a close up of", which a decoder would start half of its own with."""
    precision: FloatPrecision = "auto"
    """Of the products; weights stay float32. `auto` is 16 bits on a GPU and on a CPU with bfloat16, else float32."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the weights, the order of the images and dropout."""
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 3
    """Time between checkpoints within an epoch: the most work that a kill loses."""
    overwrite: bool = False
    """Start the run again. Its model stays until the first epoch has made a new one."""


class TuneSettings(Section):
    name: RunName = "tune"
    """The search's folder in `WORKDIR/runs/`."""
    space: dict[str, Any] = {}
    """For each `model` or `train` setting to search: `choice`, `grid`, `uniform`, `log_uniform` or `integer`."""
    trials: PositiveInt | None = None
    """The most trials. Default, unless `hours` is given: 20, or one for each point of the grids."""
    hours: PositiveFloat | None = None
    """The most time, over all resumes. Trials that it cuts short are ranked as they stand."""
    max_images: PositiveInt | None = None
    """The trials' `train.max_images`. `best.yaml` trains on all images."""
    grace_epochs: PositiveInt = 1
    """The epochs before a trial can first be stopped."""
    reduction: Annotated[int, Field(ge=2)] = 2
    """At each rung about one trial in this many goes on, for this many times the epochs."""
    at_once: Count | None = None
    """Trials side by side. Default: as many as the cluster has room for."""
    workers: Count = 1
    """Data-parallel workers for each trial."""
    gpu_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The part of a GPU that a trial takes: 0.25 runs four on each."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the choice of values."""
    overwrite: bool = False
    """Delete the search's trials, and start again."""


class DecodingSettings(Section):
    """What changes a caption, apart from the model."""

    beam_size: Annotated[int, Field(ge=1, le=64)] = 3
    """Captions kept alive at each step of the search."""
    min_words: Annotated[int, Field(ge=1, le=MAX_WORDS)] = 1
    """The shortest caption."""
    max_words: Annotated[int, Field(ge=1, le=MAX_WORDS)] = 20
    """The longest caption."""
    length_penalty: Annotated[float, Field(ge=0, le=3)] = 0
    """Captions are ranked by log-probability over length to this power. Higher gives longer ones; try 1."""
    no_repeats: bool = True
    """No word follows itself, even after "and" or "or", and no three words in a row come twice."""
    no_echoes: bool = True
    """A noun comes again only for a second thing: "a black dog and a brown dog", but not "a bed with a white bed"."""
    name_bonus: Annotated[float, Field(ge=-10, le=10)] = 1
    """Added to the log-probability of a name that the model is sure of. Higher names more things, and some wrongly."""
    alternatives: Annotated[int, Field(ge=0, le=63)] = 0
    """Further captions to store. Without `sample`, they are the runners-up, and fewer than `beam_size`."""
    sample: bool = False
    """Draw each word at random from the ten likeliest, in place of searching."""
    temperature: PositiveFloat = 1
    """With `sample`, lower is safer and higher is more varied."""
    seed: Annotated[int, Field(ge=0)] = 0
    """With `sample`, the same seed gives a photo the same captions, whatever the batch or the worker."""
    sentence_case: bool = False
    """Begin with a capital and end with a full stop, as alt text should."""


class NameSettings(Section):
    """For a model whose backbone has a text encoder."""

    names: Location | None = None
    """A text file of your own names, one on each line, for keywords and captions. An output keeps it."""
    only_names: bool = False
    """Use no names but those in `names`."""


class CaptionerSettings(PromptSettings, NameSettings, DecodingSettings):
    """What `Captioner` takes."""


class EstimateSettings(Section):
    """For `caption --dry-run`. A real run ignores them."""

    dry_run_images: PositiveInt | None = None
    """The size of a dry run's sample. Default: 200, or 3,000 on a GPU, or 48 for a model that takes a prompt."""
    price_per_hour: Annotated[float, Field(ge=0)] | None = None
    """What the whole cluster costs, for a dry run's estimate."""
    price_per_million_input_tokens: Annotated[float, Field(ge=0)] | None = None
    """What a hosted model charges, for a dry run's estimate."""
    price_per_million_output_tokens: Annotated[float, Field(ge=0)] | None = None
    """The same for the tokens that it writes."""


class CaptionSettings(EstimateSettings, UrlSettings, CaptionerSettings, BatchSettings):
    input: Locations = []
    """Folders, globs, images, tar shards, zips, Parquet files or lists. Default in a job: the work folder's corpus."""
    output: Location | None = None
    """The output folder."""
    model: Locations = []
    """A model folder, a bundled name, or hf:, openai: or python:. Default: the job's, the output's, the starter."""
    fallback: Location | None = None
    """A second model, of any kind, which redoes the captions below `min_confidence`."""
    max_fallback_share: Annotated[float, Field(ge=0, le=1)] = 1
    """The most of the output's captions that go to the fallback, least confident first. An output keeps it."""
    topics: Location | None = None
    """A table of each image's topics, in place of the model's extractor."""
    precision: Literal[FloatPrecision, "int8"] = "auto"
    """`auto` is float16 on a GPU, int8 on x86 for a calibrated model, else float32. `hf:` models prefer bfloat16."""
    min_confidence: Annotated[float, Field(ge=0, le=1)] = DEFAULT_MIN_CONFIDENCE
    """Captions with a lower `confidence` are counted and shown as doubtful. An output keeps the last one given."""
    embeddings: bool = False
    """Store each image's unit vector in the column `embedding`, for `search` by meaning. An output keeps this."""
    image_column: str | None = None
    """In a list, the column that names the photos. Default: the one with a usual name, else the one that has them."""
    split: Split | None = None
    """Of a list with a `split` column, such as a corpus, only this split."""
    limit: PositiveInt | None = None
    """Only the first images of the input, to try it out."""
    sample_size: PositiveInt | None = None
    """Only this many images, drawn uniformly from the input. A larger sample holds a smaller one."""
    sample_seed: Annotated[int, Field(ge=0)] = 0
    """Seeds that draw."""
    check_changes: bool | None = None
    """Look up a list's entries, and read replaced files, to see whether they changed. Default: all but URLs."""
    exclude: Locations = []
    """Globs of files or folders to skip, such as `*_mask.png` or `drafts`."""
    moved_from: Location | None = None
    """The folder that the input was in before. Its rows get the new paths, and are not captioned again."""
    prune: bool = False
    """Remove the rows of images that have vanished from the input."""
    max_pruned_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """`prune` refuses to remove more than this share of the input's rows, unless they are ten or fewer."""
    upgrade: bool = False
    """Caption again, row by row, what another model or other decoding settings wrote."""
    overwrite: bool = False
    """Replace all of the output's rows. They are deleted once the first image has its new caption."""

    @property
    def urls(self) -> UrlSettings:
        return UrlSettings(**self.model_dump(include=set(UrlSettings.model_fields)))

    def for_fallback(self) -> "CaptionSettings":
        """The fallback is another model, so it is fitted to the cluster on its own."""
        return self.model_copy(update={"workers": None, "batch_size": None, "precision": "auto"})


class EvaluateSettings(ColumnSettings):
    captions: Location | None = None
    """A caption output or a COCO results file. Default in a job: `caption.output`."""
    references: Location | None = None
    """Annotations or a work folder. Default in a job: the work folder."""
    split: Split | None = None
    """Only the references of this split. Default in a job: `caption.split`."""
    intervals: bool = False
    """Add CIDEr's 95% bootstrap interval, as `CIDEr_low` and `CIDEr_high`."""
    by_subject: bool = False
    """Add CIDEr for photos of people, animals, vehicles, food, rooms and other things."""
    against: Location | None = None
    """Other captions of the same images. Adds the paired difference in CIDEr, with its 95% interval."""
    spice: bool = False
    """Add SPICE and its subcategories."""
    corenlp: Location | None = None
    """The local folder of Stanford CoreNLP 3.6.0, which SPICE needs. It implies `spice`."""


class ClusterSettings(Section):
    gpus: Annotated[int, Field(ge=0, le=MAX_COUNT)] | None = None
    """The most GPUs to use, and to ask an autoscaler for. Default: `RAY_CAPTION_GPUS`, else those that are there."""
    cpus: Count | None = None
    """The same for CPU cores, those of GPU nodes included. Default: `RAY_CAPTION_CPUS`, else those that are there."""


class Job(Section):
    """A whole job file."""

    workdir: Location | None = None
    """The work folder of `prepare`, `extract`, `topics`, `train` and `tune`."""
    cluster: ClusterSettings = ClusterSettings()
    prepare: PrepareSettings = PrepareSettings()
    extract: ExtractSettings = ExtractSettings()
    topics: TopicSettings = TopicSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    tune: TuneSettings = TuneSettings()
    caption: CaptionSettings = CaptionSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    teacher: CaptionSettings = CaptionSettings()
    """A run of `caption` before all other stages. `prepare` takes its captions as a dataset."""
