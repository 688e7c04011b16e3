"""A model folder's README.md: what the model learned from, how it scores, and the terms that come with it."""

import re
from collections.abc import Iterator

from ray_caption.artifacts.model_folder import CARD_FILE, Ancestor, ModelDescription, StoredModel
from ray_caption.progress import counted, model_labelled_note, upper_bound_note
from ray_caption.storage import files

_DATASET_TERMS = {
    "coco": (
        "COCO (Lin et al., ECCV 2014) was captioned by crowd workers. Its captions are under CC BY 4.0. Its photos are "
        "from Flickr, each under its own licence, and many of those are non-commercial. Other data in COCO's format "
        "has its own terms."
    ),
    "varied": (
        "Its captions are model-labelled. Its photos are from ImageNet (Deng et al., CVPR 2009), which is offered for "
        "non-commercial research, the Grocery Store Dataset (MIT) and Alexey Grigorev's clothing dataset (CC0)."
    ),
    "flickr8k": (
        "Flickr8k (Hodosh, Young and Hockenmaier, JAIR 2013) was captioned by crowd workers. "
        "Its makers offer it for non-commercial research and education."
    ),
    "flickr30k": (
        "Flickr30k (Young et al., TACL 2014) was captioned by crowd workers. "
        "Its makers offer it for non-commercial research and education."
    ),
}
_BACKBONE_TERMS = {
    "google/siglip-base-patch16-224": "Its weights are under Apache 2.0. It learned from WebLI, a set of web images.",
    "timm/resnet50.a1_in1k": (
        "Its weights are under Apache 2.0. It learned from ImageNet-1k, whose photos are offered for "
        "non-commercial research and education."
    ),
}
_UNKNOWN_TERMS = "ray-caption does not know its terms."


def write_card(folder: str, model: StoredModel, validation_images: int) -> None:
    """A card that is already about this model stays, with whatever people have added to it."""
    path = files.join(folder, CARD_FILE)
    if not (files.stat(path) and model.id.encode() in files.read_bytes(path)):
        paragraphs = _paragraphs(model, validation_images)
        files.write_bytes(path, ("\n\n".join(paragraphs) + "\n").encode(errors="backslashreplace"))


def _paragraphs(model: StoredModel, validation_images: int) -> Iterator[str]:
    described = model.description
    state = "fine-tuned" if model.tuned_backbone() else "frozen"
    yield f"# Captioning model {model.id}"
    yield (
        f"{described.settings.title} with {counted(len(described.vocabulary), 'word')} and "
        f"{counted(len(described.topic_words), 'topic word')}, on the {state} backbone "
        f"{_code(described.backbone.name)}. `model.json` has all of its settings."
    )
    if model.name_list:
        yield f"It also copies any of {counted(len(model.name_list.names), 'name')} into its captions."
    yield "## Data"
    yield "\n".join(_data(described))
    yield "## Scores"
    if "val_CIDEr" in described.scores:
        yield (
            f"Its CIDEr on {counted(validation_images, 'validation image')} is {described.scores['val_CIDEr']:.3f}"
            f"{upper_bound_note(described.extractor.upper_bound)}{model_labelled_note(described.teachers)}. "
            "Those images also chose the epoch, and `confidence` was fitted on them."
        )
    else:
        yield "There were no validation images, so it has no score, and its captions have no `confidence`."
    yield "## Terms"
    yield "\n".join(_terms(described))


def _data(described: ModelDescription) -> Iterator[str]:
    each = ", ".join(f"{count:,} from {_code(name)}" for name, count in described.datasets.items())
    yield f"- It was trained on {counted(described.training['images'], 'image')}" + (f": {each}." if each else ".")
    if described.teachers:
        yield f"- Some or all of its captions are model-labelled, by {', '.join(map(_code, described.teachers))}."
    if described.started_from:
        yield f"- It started from {_ancestor(described.started_from)}."
    elif described.training.get("start_from"):
        yield f"- It started from {_code(described.training['start_from'])}."
    else:
        yield "- It started from no other captioning model."
    if described.is_its_start:
        yield "- No epoch validated better than that start, so it still has the start's weights."
    if described.topics_from:
        yield f"- Its topic extractor is that of {_ancestor(described.topics_from)}."
    if described.training.get("word_vectors"):
        yield f"- Its embeddings started from {_code(files.name(described.training['word_vectors']))}."


def _ancestor(ancestor: Ancestor) -> str:
    data = ", ".join(map(_code, ancestor.datasets)) or "data that it did not record"
    return f"{_code(ancestor.name)} ({ancestor.id}), which learned from {data}"


def _terms(described: ModelDescription) -> Iterator[str]:
    backbone = described.backbone.name
    yield f"- The backbone {_code(backbone)}: {_BACKBONE_TERMS.get(backbone, _UNKNOWN_TERMS)}"
    for name in described.as_ancestor("", "").datasets:
        how = "The data" if name in described.own_data() else "The inherited data"
        yield f"- {how} {_code(name)}: {_DATASET_TERMS.get(name.lower().rstrip('0123456789'), _UNKNOWN_TERMS)}"


def _code(text: str) -> str:
    """A name that a user chose, which must not be read as Markdown."""
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"
