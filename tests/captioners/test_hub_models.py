"""hf: models, with a tiny one of random weights."""

import functools
import json
import shutil

import pytest
from PIL import Image

import ray_caption
from ray_caption import InputError
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted import load_prompted
from ray_caption.config.settings import PromptSettings
from ray_caption.text.replies import plain_sentence
from tests.support import local
from tests.support.local import rows_by_name
from tests.support.running import running, wait_for
from tests.support.scenes import write_photos
from tests.support.tiny_vlm import write_vlm


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(10))
    return tmp_path / "photos"


@pytest.fixture
def caption(photos, tiny_vlm):
    return functools.partial(local.caption, photos, model=f"hf:{tiny_vlm}", max_failed_share=1)


def captions(output):
    return {name: row["caption"] for name, row in rows_by_name(output).items()}


def test_a_batch_with_prompts_of_any_length_gives_what_single_photos_give(photos, tiny_vlm, tmp_path, out):
    lines = [f"{number}.jpg,{'ball ' * number}" for number in range(10)]
    (photos / "list.csv").write_text("\n".join(["file_name,words", *lines]))
    asked = {"model": f"hf:{tiny_vlm}", "prompt": "on {words}", "max_failed_share": 1, "precision": "float32"}
    run = local.caption(photos / "list.csv", out, **asked)
    single = local.caption(photos / "list.csv", tmp_path / "single", batch_size=1, **asked)
    assert captions(out) == captions(tmp_path / "single")
    assert len(set(captions(out).values())) > 3
    assert (run.input_tokens, run.output_tokens) == (single.input_tokens, single.output_tokens)


@pytest.mark.parametrize(
    ("asked", "has_bfloat16", "used"),
    [("auto", True, "bfloat16"), ("auto", False, "float32"), ("float32", True, "float32")],
)
def test_auto_takes_bfloat16_only_on_a_cpu_that_has_it(asked, has_bfloat16, used, tiny_vlm, monkeypatch):
    monkeypatch.setattr("ray_caption.models.devices.cpu_has_bfloat16", lambda: has_bfloat16)
    spec = load_prompted(f"hf:{tiny_vlm}", PromptSettings(), asked)
    generator = spec.answerer(DeviceConfig("cpu", spec.precision_on("cpu")))
    assert str(generator.model.dtype) == f"torch.{used}"


def test_by_default_a_photo_is_one_tile_and_its_caption_one_sentence(caption, tmp_path, out):
    one, many = caption(out), caption(tmp_path / "tiled", tiles=True)
    assert one.input_tokens < many.input_tokens - 10 * 4 * 4
    assert one.succeeded > 5
    assert all(text.startswith("A") and text.count(".") == 1 for text in filter(None, captions(out).values()))


def test_a_control_token_in_a_prompt_stays_text(caption, out):
    assert "refused" not in caption(out, prompt="<image> on <end_of_utterance>").failures


def test_an_odd_shape_and_a_block_without_a_readable_photo_pass(caption, photos, out):
    Image.new("RGB", (3000, 1)).save(photos / "strip.png")
    (photos / "bad.jpg").write_text("no photo")
    caption(out, batch_size=1)
    assert len(rows_by_name(out)) == 12 and rows_by_name(out)["bad"]["error_kind"] == "corrupt"


def test_the_output_pins_the_weights_and_holds_no_copy(caption, photos, tiny_vlm, tmp_path, out):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    caption(out, model=f"hf:{folder}", limit=4)
    assert not list(out.rglob("*.safetensors"))
    assert local.caption(photos, out, max_failed_share=1).planned == 6
    write_vlm(folder, seed=1)
    with pytest.raises(InputError, match="made with revision"):
        local.caption(photos, out)
    assert local.caption(photos, out, upgrade=True, max_failed_share=1).planned == 10
    assert ray_caption.status(out)["model"] == f"hf:{folder}"
    for format in ("jsonl", "csv", "parquet", "coco", "html", "sidecar"):
        assert ray_caption.export(out, format, tmp_path / f"export.{format}") > 0


def test_a_hub_model_stays_at_its_commit_until_an_upgrade(photos, tiny_vlm, tmp_path, out, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--us--tiny"

    def publish(commit):
        shutil.copytree(tiny_vlm, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    def revision_after(**settings):
        local.caption(photos, out, model="hf:us/tiny", max_failed_share=1, **settings)
        return json.loads((out / "_captions.json").read_text())["prompted"]["revision"]

    publish("a" * 40)
    assert revision_after(limit=3) == "a" * 40
    publish("b" * 40)
    assert revision_after() == "a" * 40
    assert revision_after(upgrade=True) == "b" * 40


def test_a_models_own_code_is_never_run(caption, tiny_vlm, tmp_path, out):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForImageTextToText"], "own.Model")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="no code of its own"):
        caption(out, model=f"hf:{folder}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "hf:nowhere"}, "neither a local folder"),
        ({"model": "hf:no/such-model"}, "could not be downloaded"),
        ({"beam_size": 5}, "`beam_size` is for trained models"),
        ({"model": "resnet50", "prompt": "Hello"}, "`prompt` is for hf:"),
        ({"model": ["resnet50", "openai:x"]}, "decode together"),
        ({"precision": "int8"}, "cannot run in int8"),
        ({"prompt": "{language}"}, "Only a list has columns"),
    ],
)
def test_a_mistake_is_named_before_any_row(caption, out, settings, message):
    with pytest.raises(InputError, match=message):
        caption(out, **settings)
    assert not list(out.glob("*.parquet"))


@pytest.mark.parametrize(
    ("reply", "caption"),
    [
        ("In this image we can see a dog. It is brown.", "A dog."),
        ('"A  flag of the U.S. in St. Louis"\n', "A flag of the U.S. in St. Louis."),
        ('A sign that says "Stop." It is red.', 'A sign that says "Stop."'),
        ("A 3.5 inch disk", "A 3.5 inch disk."),
    ],
)
def test_the_default_prompts_reply_becomes_one_plain_sentence(reply, caption):
    assert plain_sentence(reply) == caption


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(500)
def test_on_ray_a_killed_job_resumes_without_losing_or_repeating_a_row(tiny_vlm, cli, tmp_path, out):
    write_photos(tmp_path / "many", range(400))
    command = ["caption", tmp_path / "many", "-o", out, "--set", "max_failed_share=1", "--set", "commit_seconds=0"]
    with running(tmp_path / "log", *command, "--model", f"hf:{tiny_vlm}", "--set", "batch_size=2"):
        wait_for(lambda: list(out.glob("part-*.parquet")))
    before = rows_by_name(out)
    assert 0 < len(before) < 400
    assert cli(*command).returncode == 0
    after = rows_by_name(out)
    assert len(after) == 400 and before.items() <= after.items()
