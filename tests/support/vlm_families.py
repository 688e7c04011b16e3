"""Tiny random models of the usual families, each with its real architecture and processor class."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The weights are large enough for the photo and the prompt to decide the words.
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.5}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}


def tokenizer(*others, pad="<pad>", **named):
    """One token for each byte, and the named special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = tf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token=pad, extra_special_tokens=named
    )
    made.add_tokens(list(others), special_tokens=True)
    return made


def template(image, generation_prompt="assistant:"):
    return (
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}" + image + "{% endif %}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"
    )


def token_ids(words):
    return {name: getattr(words, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}


def text_config(words, model_type, **more):
    return {
        **SIZES,
        **token_ids(words),
        "num_key_value_heads": 2,
        "vocab_size": len(words),
        "model_type": model_type,
        **more,
    }


def qwen(generation_prompt="assistant:"):
    names = ["image_pad", "video_pad", "vision_start", "vision_end"]
    words = tokenizer(*(f"<|{name}|>" for name in names))
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": 96**2}, patch_size=8)
    chat = template("<|vision_start|><|image_pad|><|vision_end|>", generation_prompt)
    processor = tf.Qwen3VLProcessor(images, words, tf.Qwen3VLVideoProcessor(), chat_template=chat)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 8}
    return processor, tf.Qwen3VLConfig(
        text_config=text_config(words, "qwen3_vl_text", head_dim=16, rope_parameters=rope),
        vision_config={**vision, "out_hidden_size": 32, "deepstack_visual_indexes": [0], "initializer_range": 0.5},
        **{f"{name.removesuffix('_pad')}_token_id": words.convert_tokens_to_ids(f"<|{name}|>") for name in names},
    )


def gemma():
    words = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    chat = "<s>" + template("<start_of_image>")
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessor(**SQUARE), words, chat, image_seq_length=4)
    return processor, tf.Gemma3Config(
        text_config=text_config(words, "gemma3_text", head_dim=16),
        vision_config=VISION,
        mm_tokens_per_image=4,
        **{f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )


def internvl():
    words = tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    images, videos = tf.GotOcr2ImageProcessor(**SQUARE), tf.InternVLVideoProcessor()
    processor = tf.InternVLProcessor(images, words, videos, image_seq_length=4, chat_template=template("<IMG_CONTEXT>"))
    return processor, tf.InternVLConfig(
        text_config=text_config(words, "qwen2"), vision_config=VISION, image_token_id=words.context_image_token_id
    )


def smolvlm2():
    words = tokenizer("<fake_token_around_image>", "<global-img>", image_token="<image>")
    images = tf.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = tf.SmolVLMProcessor(images, words, tf.SmolVLMVideoProcessor(), 4, template("<image>"))
    return processor, tf.SmolVLMConfig(
        text_config=text_config(words, "llama"),
        vision_config=VISION,
        image_token_id=words.image_token_id,
        pad_token_id=words.pad_token_id,
    )


def llava():
    words = tokenizer(image_token="<image>")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE["size"])
    processor = tf.LlavaProcessor(images, words, 8, "default", template("<image>"), num_additional_image_tokens=1)
    return processor, tf.LlavaConfig(
        text_config=text_config(words, "llama"),
        vision_config={**VISION, "model_type": "clip_vision_model"},
        image_token_index=words.image_token_id,
        vision_feature_layer=-1,
    )


def joycaption():
    """LLaVA on SigLIP, with a template that takes each message as one string. This one has no pad token either."""
    words = tokenizer(pad=None, image_token="<image>")
    chat = (
        "<s>{% for message in messages %}{{ message.role + ':' + ('<image>' if loop.first else '') + message.content }}"
        "</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return tf.LlavaProcessor(tf.SiglipImageProcessor(**SQUARE), words, 8, "full", chat), tf.LlavaConfig(
        text_config=text_config(words, "llama"),
        vision_config={**VISION, "model_type": "siglip_vision_model"},
        image_token_index=words.image_token_id,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )


def florence():
    words = tokenizer(image_token="<image>")
    images = tf.CLIPImageProcessor(**SQUARE, do_center_crop=False)
    images.image_seq_length = 17
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    bart = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    bart |= {"d_model": 32, "vocab_size": len(words), "init_std": 0.5, "forced_eos_token_id": None}
    stage = {"depths": 1, "patch_size": 8, "patch_stride": 8, "patch_padding": 0, "patch_prenorm": False}
    stage |= {"embed_dim": 32, "num_heads": 2, "num_groups": 2}
    return tf.Florence2Processor(images, words), tf.Florence2Config(
        text_config={**bart, **token_ids(words), "decoder_start_token_id": words.eos_token_id, "model_type": "bart"},
        vision_config={name: [value] for name, value in stage.items()} | {"window_size": 4, "projection_dim": 32},
        image_token_id=words.image_token_id,
    )


def paligemma():
    words, images = tokenizer(image_token="<image>"), tf.SiglipImageProcessor(**SQUARE)
    images.image_seq_length = 16
    text = text_config(words, "gemma", head_dim=16)  # Before the processor adds its tokens for places
    return tf.PaliGemmaProcessor(images, words), tf.PaliGemmaConfig(
        text_config=text,
        vision_config={**VISION, "model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=words.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )


def blip():
    words = tokenizer()
    text = {**SIZES, **token_ids(words), "vocab_size": len(words), "sep_token_id": words.eos_token_id}
    processor = tf.BlipProcessor(tf.BlipImageProcessor(**SQUARE), words)
    return processor, tf.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.5)


CHAT_FAMILIES = [qwen, gemma, internvl, smolvlm2, llava, joycaption]
FAMILIES = [*CHAT_FAMILIES, florence, paligemma, blip]


def write_family(folder, family, **options):
    processor, config = family(**options)
    config.tie_word_embeddings = False  # Tied random weights would only repeat the last token.
    config.get_text_config().tie_word_embeddings = False
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "projector" in name and weight.ndim > 1:  # Some start at zero, which would hide the photo.
                weight.normal_(std=0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
