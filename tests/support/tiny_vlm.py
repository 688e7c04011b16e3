"""A real vision-language model of SmolVLM's kind, with random weights and a vocabulary of a few words."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["A", "User:", "Assistant:", "ball", "box", "kite", "grass", "sand", "water", "on", "red.", "blue."]
TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:{% for part in message.content %}"
    "{% if part.type == 'text' %} {{ part.text }}{% else %}<image>{% endif %}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def write_vlm(folder, seed=0, reply=None):
    """With `reply`, a sentence of different WORDS, that is all that it ever says."""
    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(["<pad>", "<unk>", *WORDS])}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", eos_token="<end_of_utterance>"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<global-img>"]})
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.5  # Large enough for the photo and the prompt to decide the words
    ends = {"pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Idefics3Config(
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        text_config={**sizes, **ends, "model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    model = transformers.Idefics3ForConditionalGeneration(config)
    if reply:
        _recite(model, tokenizer.convert_tokens_to_ids(["Assistant:", *reply.split(), tokenizer.eos_token]))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def _recite(model, tokens):
    """With its one layer silenced, a token alone decides the next."""
    text = model.model.text_model
    for weight in (text.layers[0].self_attn.o_proj.weight, text.layers[0].mlp.down_proj.weight, model.lm_head.weight):
        weight.zero_()
    torch.nn.init.eye_(text.embed_tokens.weight)
    model.lm_head.weight[tokens[1:], tokens[:-1]] = 10
