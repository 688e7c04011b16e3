"""hf: with each of the usual families of models."""

import io
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from ray_caption import InputError
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted import load_prompted
from ray_caption.captioners.prompted.constrained import JsonGrammar
from ray_caption.captioners.prompted.generation import load_dialect
from ray_caption.captioners.prompted.reply import Reply, ReplyReader
from ray_caption.captioners.prompted.schema import ReplySchema
from ray_caption.captioners.spec import Caption
from ray_caption.config.settings import PromptSettings
from tests.support import vlm_families
from tests.support.scenes import scene_bytes
from tests.support.vlm_families import FAMILIES, write_family

CPU = DeviceConfig("cpu", "float32")
SHAPES = [(64, 48), (30, 90), (120, 40)]


def jpeg(number, size):
    data = io.BytesIO()
    Image.open(io.BytesIO(scene_bytes(number))).resize(size).save(data, "JPEG")
    return data.getvalue()


JPEGS = [jpeg(number, size) for number, size in enumerate(SHAPES)]


def spec_of(folder, **settings):
    return load_prompted(f"hf:{folder}", PromptSettings(**settings), "float32")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prompt", [None, "{words}"])
def test_a_batch_of_mixed_sizes_gives_what_single_photos_give(family, prompt, tmp_path, monkeypatch):
    # A random model ends no sentence, so its text is taken as it comes.
    monkeypatch.setattr(ReplyReader, "__call__", lambda reader, text, was_cut: Reply(Caption(text)))
    spec = spec_of(write_family(tmp_path, family), prompt=prompt, max_tokens=6)
    if prompt and family is vlm_families.blip:
        with pytest.raises(InputError, match="Leave out `prompt`"):
            spec.answerer(CPU)
        return
    answer, prompts = spec.answerer(CPU), spec.texts([{"words": "ball " * count} for count in (1, 4, 2)])
    together = list(answer(JPEGS, prompts))
    assert together == [reply for photo in zip(JPEGS, prompts, strict=True) for reply in answer(*zip(photo))]
    assert len({reply.caption.text for reply in together}) > 1


@pytest.mark.parametrize("family", [vlm_families.internvl, vlm_families.smolvlm2])
def test_a_photo_is_one_tile_unless_tiles_are_asked_for(family, tmp_path):
    write_family(tmp_path, family)

    def tiles(**settings):
        inputs = load_dialect(tmp_path, spec_of(tmp_path, **settings).recipe).encode(JPEGS[:1], ["Hello"])
        return inputs["pixel_values"].shape[:-3].numel()

    assert tiles() == 1 < tiles(tiles=True)


@pytest.mark.parametrize(
    ("family", "options", "prompt", "ending"),
    [
        (vlm_families.florence, {}, None, "<image><s>What does the image describe?</s>"),
        (vlm_families.florence, {}, "<OCR>", "<image><s>What is the text in the image?</s>"),
        (vlm_families.paligemma, {}, None, "<image><s>caption en\n"),
        (vlm_families.joycaption, {}, "Hello", "<image>Hello</s>assistant:"),
        (vlm_families.qwen, {"generation_prompt": "<think>"}, "Hello", "Hello</s><think>\n</think>\n\n"),
        (vlm_families.qwen, {"generation_prompt": "{{ enable_thinking }}"}, "Hello", "Hello</s>False"),
    ],
)
def test_each_is_asked_in_its_own_way_and_not_to_think(family, options, prompt, ending, tmp_path):
    spec = spec_of(write_family(tmp_path, family, **options), prompt=prompt)
    dialect = load_dialect(tmp_path, spec.recipe)
    assert dialect.tokenizer.decode(dialect.encode(JPEGS[:1], spec.texts([{}]))["input_ids"][0]).endswith(ending)


def test_even_a_random_model_keeps_to_a_schema(tmp_path):
    word = {"type": "string", "pattern": "^[a-z]{3,12}$"}
    fields = {
        "caption": word,
        "keywords": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
        "indoors": {"type": "boolean"},
    }
    (tmp_path / "schema.json").write_text(json.dumps({"properties": fields, "required": list(fields)}))
    spec = spec_of(write_family(tmp_path / "model", vlm_families.qwen), schema=tmp_path / "schema.json")
    columns = spec.build(CPU)(JPEGS, spec.texts([{}] * len(JPEGS)))
    assert columns["error"].null_count == len(JPEGS) and columns["indoors"].null_count == 0
    assert len(set(columns["caption"].to_pylist())) > 1


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", '{"model_type": "gpt2"}', "does not write about images"),
        ("chat_template.jinja", "", "no chat template"),
        ("chat_template.jinja", "{% for m in messages %}{{ m.content + '' }}{% endfor %}", "no place for an image"),
    ],
)
def test_what_cannot_work_is_refused_before_its_weights_are_fetched(file, content, cause, tmp_path, monkeypatch):
    folder, fetched = write_family(tmp_path, vlm_families.llava), []
    (folder / file).write_text(content)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: folder / "config.json")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, allow_patterns, **__: fetched.extend(allow_patterns) or folder
    )
    with pytest.raises(InputError, match=cause):
        spec_of("us/tiny").answerer(CPU)
    assert "*.json" in fetched and "*.safetensors" not in fetched


def test_weights_that_are_missing_are_not_left_random(tiny_vlm, tmp_path):
    path = shutil.copytree(tiny_vlm, tmp_path / "model") / "model.safetensors"
    safetensors.torch.save_file(dict(list(safetensors.torch.load(path.read_bytes()).items())[1:]), path)
    with pytest.raises(InputError, match="lack weights"):
        spec_of(path.parent).answerer(CPU)


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("Dr. Lee holds a 2.5 kg fish.", True),
        ("A man in front of St. Paul's.", True),
        ("A ball. It is red.", False),
        ("indoors, outdoors, kitchen.", False),
    ],
)
def test_a_local_model_is_held_to_one_sentence(text, fits, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_family(tmp_path, vlm_families.qwen))
    tokens = tokenizer.encode(json.dumps({"caption": text}), add_special_tokens=False)

    def allows(one_sentence):
        schema = ReplySchema({"properties": {"caption": {"type": "string"}}})
        constrain = JsonGrammar(schema, tokenizer, {tokenizer.eos_token_id}, one_sentence).for_batch()
        logits = torch.zeros(1, len(tokenizer))
        return all(
            constrain(torch.tensor([[0, *tokens[:place]]]), logits)[0, token].isfinite()
            for place, token in enumerate(tokens)
        )

    assert allows(False) and allows(True) == fits


@pytest.mark.parametrize(("words", "is_ended"), [(["ball"] * 200, True), (list(map(str, range(100))), False)])
def test_a_reply_that_only_repeats_itself_is_ended(words, is_ended, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_family(tmp_path, vlm_families.qwen))
    tokens = tokenizer.encode('{"caption": "' + " ".join(words), add_special_tokens=False)
    schema, end = ReplySchema({"properties": {"caption": {"type": "string"}}}), tokenizer.eos_token_id
    constrain, logits = JsonGrammar(schema, tokenizer, {end}, False).for_batch(), torch.zeros(1, len(tokenizer))
    allowed = (constrain(torch.tensor([[0, *tokens[:place]]]), logits)[0].isfinite() for place in range(len(tokens)))
    assert any(each.nonzero().flatten().tolist() == [end] for each in allowed) == is_ended
