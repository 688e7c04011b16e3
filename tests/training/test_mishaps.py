import os

import pytest

from ray_caption import InputError, RayCaptionError
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.training.data.examples import load_examples
from tests.support import local


def stop(step, steps):
    raise KeyboardInterrupt


def test_extract_beside_a_run_never_pairs_a_caption_with_another_grid(train, work):
    folder = WorkDir.open(work)
    examples = load_examples(folder, folder.latest("features"))
    examples.store.read()
    os.utime(examples.images[0].uri, (1, 1))
    local.extract(work)
    with pytest.raises(RayCaptionError, match="changed while it was being read"):
        examples.store.read()


def test_a_flipped_bit_in_a_grid_names_its_file(train, work):
    (part,) = work.glob("features/*/part-*")
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 4
    part.write_bytes(data)
    with pytest.raises(InputError, match=f"{part} is not a readable.*Delete it"):
        train()


def test_overwrite_keeps_the_model_until_there_is_a_new_one(train, work):
    model = train(epochs=1).model
    first = load_model(model).id
    with pytest.raises(InputError, match="this run's own model"):
        train(start_from=model, overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        train(stop, seed=1, overwrite=True)
    assert load_model(model).id == first
    (work / "runs/default/run.json").write_text("{")
    assert load_model(train(epochs=1, seed=1, overwrite=True).model).id != first
