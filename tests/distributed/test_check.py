from dataclasses import replace

import pytest
import yaml

import ray_caption
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.distributed.cluster.node_checks import NodeCheck, library_versions
from tests.support.scenes import write_photos


@pytest.fixture
def sound(tmp_path, tiny_backbone):
    (tmp_path / "marker").touch()
    uris = [*write_photos(tmp_path / "photos", range(2)), str(tmp_path / "one missing photo.jpg")]
    return NodeCheck(library_versions(), uris, [str(tmp_path / "marker")], fetch_backbone(str(tiny_backbone)))


def test_each_problem_gets_a_sentence_of_its_own(sound, tmp_path):
    assert sound.run(has_gpu=False) == []
    faulty = replace(
        sound,
        versions=sound.versions | {"timm": "0.1"},
        uris=[str(tmp_path / "not mounted/a.jpg")],
        markers=[str(tmp_path / "photos/marker")],
    )
    versions, reading, writing = faulty.run(has_gpu=False)
    assert "timm" in versions and "not 0.1" in versions and "torch" not in versions
    assert "not mounted/a.jpg" in reading and f"cannot write to {tmp_path / 'photos'}" in writing


def test_a_sound_job_passes_and_leaves_nothing(ray_cluster, tmp_path, tiny_model):
    write_photos(tmp_path / "photos", range(2))
    caption = {"input": str(tmp_path / "photos"), "output": str(tmp_path / "out"), "model": str(tiny_model)}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"cluster": {"gpus": 8}, "caption": caption}))
    assert list(ray_caption.check(tmp_path / "job.yaml").values()) == [[]], "a private Ray waits for no GPU"
    assert not list((tmp_path / "out").iterdir())
    with pytest.raises(ray_caption.InputError, match="No images"):
        ray_caption.check(tmp_path / "job.yaml", {"caption.input": str(tmp_path / "out")})
