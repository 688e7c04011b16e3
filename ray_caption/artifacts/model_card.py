"""A model folder's README.md: what the model learned from, how it scores, and the terms that come with it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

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


class Findings(NamedTuple):
    """What training measured, and the model's description does not hold."""

    validation_images: int
    cider_at_start: float | None = None
    share_kept: float | None = None
    """Of made-up images of the start's other subjects, those that it still captions much as the start does."""


def has_card(folder: str, model: StoredModel) -> bool:
    """A card that is already about this model is to stay, with whatever people have added to it."""
    path = files.join(folder, CARD_FILE)
    return files.stat(path) is not None and model.id.encode() in files.read_bytes(path)


def write_card(folder: str, model: StoredModel, findings: Findings) -> None:
    text = "\n\n".join(_paragraphs(model, findings)) + "\n"
    files.write_bytes(files.join(folder, CARD_FILE), text.encode(errors="backslashreplace"))


def _paragraphs(model: StoredModel, findings: Findings) -> Iterator[str]:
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
    if described.cider is not None:
        yield (
            f"Its CIDEr on {counted(findings.validation_images, 'validation image')} is {described.cider:.3f}"
            f"{upper_bound_note(described.extractor.upper_bound)}{model_labelled_note(described.teachers)}. "
            "Those images also chose the epoch, and `confidence` was fitted on them."
        )
    else:
        yield "There were no validation images, so it has no score, and its captions have no `confidence`."
    if described.started_from and not described.is_its_start:
        yield "## Gained and lost"
        yield "\n".join(_changes(described, findings))
    yield "## Terms"
    yield "\n".join(_terms(described))


def _changes(described: ModelDescription, findings: Findings) -> Iterator[str]:
    if findings.cider_at_start is None or described.cider is None:
        yield "- What it gained was not measured."
    else:
        yield f"- Validation CIDEr went from the start's {findings.cider_at_start:.3f} to {described.cider:.3f}."
    if findings.share_kept is None:
        yield "- What it lost of the start's other subjects was not measured."
    else:
        yield (
            f"- Of made-up images of the start's other subjects, {1 - findings.share_kept:.0%} now get a caption that "
            "has under half the nouns of the start's. That is an estimate of what it lost: real photos may differ more."
        )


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
