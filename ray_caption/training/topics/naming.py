"""The names of a corpus's images, for a decoder that learns to copy them."""

from collections.abc import Sequence

import numpy as np
import torch

from ray_caption.artifacts.model_folder import Copying
from ray_caption.artifacts.name_list import NameList
from ray_caption.models.copying import Subjects
from ray_caption.models.namer import NO_NAME, Namer
from ray_caption.text.slots import common_phrases
from ray_caption.training.data.stores import GridStore, Indices

COMMON_IMAGES = 150
"""With fewer images, a word is learned less well than it is copied."""
_READ_AT_ONCE, _NAMED_AT_ONCE = 65_536, 512
_UNNAMED_EVERY = 20


@torch.inference_mode()
def find_subjects(store: GridStore, name_list: NameList) -> Subjects:
    """As arrays, with an entry for each of the store's images."""
    namer, images, found = Namer(name_list), np.arange(len(store.places)), []
    for start in range(0, len(images), _READ_AT_ONCE):
        pooled = store.select(images[start : start + _READ_AT_ONCE]).read_pooled(name_list.codes.shape[1])
        found += [Subjects.of(namer(batch)) for batch in torch.from_numpy(pooled).split(_NAMED_AT_ONCE)]
    return Subjects(*(torch.cat(column).numpy() for column in zip(*found, strict=True)))


def subjects_to_learn_from(store: GridStore, name_list: NameList, training: Indices) -> Subjects:
    """A few training images get no name, as most do under `only_names`."""
    subjects = find_subjects(store, name_list)
    subjects.names[training[_UNNAMED_EVERY - 1 :: _UNNAMED_EVERY]] = NO_NAME
    return subjects


def plan_copying(captions_by_image: Sequence[Sequence[str]], name_list: NameList, start: Copying | None) -> Copying:
    """What a starting model has learned as a word stays one."""
    common = common_phrases(captions_by_image, name_list.names, COMMON_IMAGES)
    return Copying(common=sorted(common.union(start.common if start else ())))
