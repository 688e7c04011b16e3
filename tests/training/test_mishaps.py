import os

import pytest
from PIL import Image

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


def test_two_swapped_photos_of_equal_size_and_time_are_other_data(train, work, photos, tiny_model):
    first, second = sorted(photos.iterdir())[:2]
    for path in (first, second):
        Image.open(path).convert("RGB").save(path, "BMP")
        os.utime(path, (1000, 1000))
    local.extract(work)
    before = local.topics(work, epochs=1).id
    train(epochs=1)
    first.chmod(0o600)
    assert (local.extract(work).planned, local.topics(work, epochs=1).id) == (0, before)
    aside = first.rename(photos / "aside")
    second.rename(first), aside.rename(second)
    assert local.extract(work).succeeded == 2
    with pytest.raises(InputError, match="changed images without topics"):
        train(name="other")
    assert local.topics(work, epochs=1).id != before
    with pytest.raises(InputError, match="was trained before"):
        train(epochs=2)
    local.extract(work, model=tiny_model)
    assert train(name="other", epochs=1).epochs == 1
