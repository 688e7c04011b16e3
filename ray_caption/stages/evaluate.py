"""The `evaluate` command."""

from typing import Any

import numpy as np

from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import EvaluateSettings
from ray_caption.datasets.annotations.dataset import Columns
from ray_caption.errors import InputError
from ray_caption.metrics import quality
from ray_caption.metrics.java import java_works
from ray_caption.metrics.naming import subject_scores
from ray_caption.metrics.pairing import CaptionedImage, read_pairs, read_references
from ray_caption.metrics.scores import Scorer, interval
from ray_caption.metrics.spice import check_corenlp
from ray_caption.progress import counted, log
from ray_caption.storage import files

_FEW_IMAGES = 200
_Pairs = dict[int, CaptionedImage]


@lists_settings(EvaluateSettings)
def evaluate(captions: files.PathLike, references: files.PathLike, **settings: Any) -> dict[str, float]:
    """Score captions against references: BLEU, METEOR, ROUGE-L, CIDEr, invented objects and variety.

    Args:
        captions: A caption output or a COCO results file.
        references: Annotations in any layout that `prepare` reads, or a work folder.

    Returns:
        Each score by its name, such as `CIDEr`. Only images that have both a caption and references count.
        References that mark their subjects add `subjects_named`, `new_subjects_named` and `subjects_in_keywords`.

    Raises:
        InputError: A file cannot be read, or no caption can be paired with references.
    """
    asked = parse(EvaluateSettings, {**settings, "captions": captions, "references": references})
    corenlp = check_corenlp(asked.corenlp) if asked.spice or asked.corenlp else None
    truth = list(read_references(files.resolve(references), Columns(asked.image_column, asked.caption_column)))
    if not any(asked.split in (None, image.split) for image in truth):
        raise InputError(f"{references} has no images in the split {asked.split}.")
    matched = read_pairs(str(asked.captions), truth, asked.split)
    others = read_pairs(asked.against, truth, asked.split) if asked.against else None
    if others and not matched.keys() & others.keys():
        raise InputError(f"{captions} and {asked.against} have no image in common, so they cannot be compared.")
    has_java = java_works()
    _warn_of_rough_scores(len(matched), asked.intervals, has_java)

    written = [result.captions[0] for result in matched.values()]
    their_references = [truth[index].captions for index in matched]
    scores, ciders = Scorer(their_references, has_java).all_scores(written, corenlp)
    if asked.intervals:
        scores["CIDEr_low"], scores["CIDEr_high"] = interval(ciders)
    scores |= quality.invented(written, their_references) | quality.variety(written)
    scores |= subject_scores(list(matched.values()), [truth[index] for index in matched])
    confidences = [result.confidence for result in matched.values()]
    if None not in confidences:
        scores["confidence_correlation"] = quality.rank_correlation(np.array(confidences), ciders)
    if asked.by_subject:
        scores |= quality.by_subject(ciders, their_references)
    if others:
        scores |= _paired_difference(matched, others, truth, has_java)
    return scores


def _warn_of_rough_scores(images: int, intervals: bool, has_java: bool) -> None:
    if images == 1:
        log.warning("CIDEr is always 0 for a single image")
    elif images < _FEW_IMAGES and not intervals:
        log.info("On so few images, scores are rough; `intervals=True` shows how rough.")
    if not has_java:
        log.warning(
            "Java is missing, so there is no METEOR, and the other scores come from a built-in tokenizer, which can "
            "move their third decimal. Install a Java runtime for the official figures."
        )


def _paired_difference(ours: _Pairs, theirs: _Pairs, truth: list[CaptionedImage], has_java: bool) -> dict[str, float]:
    """Our CIDEr minus theirs, image by image. The luck of which images were drawn largely cancels out."""
    common = [index for index in ours if index in theirs]
    log.info("Comparing on the %s that both have", counted(len(common), "image"))
    scorer = Scorer([truth[index].captions for index in common], has_java)
    first, second = (scorer.cider_by_image([side[index].captions[0] for index in common]) for side in (ours, theirs))
    differences = first - second
    low, high = interval(differences)
    return {"CIDEr_difference": float(differences.mean()), "CIDEr_difference_low": low, "CIDEr_difference_high": high}
