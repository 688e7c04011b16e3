"""A reply is a caption or an error row. These have the shapes that today's models give."""

import pytest

from ray_caption.artifacts.recipe import PromptedRecipe
from ray_caption.captioners.prompted.reply import ReplyReader

BALL = "A red ball lies on a lawn."
THOUGHT = "Okay, the user wants a caption. It is round."


def read(text, prompt=None, was_cut=False):
    recipe = PromptedRecipe(name="openai:x", revision=None, prompt=prompt, max_tokens=128, image_size=512, tiles=False)
    return ReplyReader(recipe)(text, was_cut)


@pytest.fixture(params=[None, "Describe it."])
def prompt(request):
    return request.param


@pytest.mark.parametrize(
    "shape",
    [
        f"<think>\n{THOUGHT}\n</think>\n\n@",
        f"{THOUGHT}\n</think>\n\n@",
        "<think>\n\n</think>\n\n@",
        f"<think>{THOUGHT}</think><think>Yes.</think>@",
        f"<thinking>{THOUGHT}</thinking>\n@",
        f"<thought>{THOUGHT}</thought>@",
        f"<think>{THOUGHT}</think>\n<answer><|begin_of_box|>@<|end_of_box|></answer>",
        f"[THINK]{THOUGHT}[/THINK]@",
        f"\u25c1think\u25b7{THOUGHT}\u25c1/think\u25b7@",
        f"<|channel>thought\n{THOUGHT}<channel|>@<turn|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>@<|return|>",
        f"<seed:think>{THOUGHT}</seed:think>@",
        "<think>I'm sorry, I can't tell the make.</think>@",
        "<|begin_of_box|>@<|end_of_box|>",
        "@<|im_end|>\n<|im_start|>user\nAnd now?",
        "@<end_of_turn>",
        "@<\uff5cend\u2581of\u2581sentence\uff5c>",
        "</s><s>@</s><pad>",
        "<|object_ref_start|>@<|object_ref_end|><|box_start|>(12,40),(500,620)<|box_end|>",
        "Assistant: @",
        "Sure! @",
        'Sure! Here is a short caption:\n\n"@"',
        "Sure, here's a caption for the photo: @",
        "Of course. Here\u2019s a short description of the image:\n\n**@**",
        "Certainly! Here is the alt text you asked for.\n\n> @",
        "**Caption:** @",
        "**Alt text**: \u201c@\u201d",
        "## Caption\n\n@",
        "Here are a few caption options for the photo:\n\n1. @\n2. Playtime.",
        'Okay, here are some captions, by mood:\n\n**Plain:**\n\n*   "@"\n*   "Round."\n\nWant more?',
        "Here are three options:\n\n* **Simple:** @\n* **Funny:** Having a ball.",
        "@\n\nLet me know if you would like a longer one!",
        '"@"\n\nWould you like another tone?',
        "```\n@\n```",
        "Here you go:\n```text\n@\n```\nEnjoy.",
        '```json\n{"caption": "@"}\n```',
        '{"Description": "@", "tags": ["ball"]}',
        "Voici une l\u00e9gende pour la photo : @",
        "I can't identify people in photos, but I can describe the scene. @",
    ],
)
def test_only_the_caption_is_kept(shape, prompt):
    assert read(shape.replace("@", BALL), prompt).caption.text == BALL


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, I can't help with that.",
        "I\u2019m sorry, but I can\u2019t assist with that request.",
        "Sorry, I cannot describe this image.",
        "I can't help with identifying people in photos.",
        "I'm unable to view images. Could you describe it?",
        "I am not able to provide a caption for this content.",
        "I apologize, but I do not feel comfortable with this image.",
        "As a text-based language model, I cannot see images.",
        "I don't see an image in your message.",
        "It looks like you forgot to attach the photo.",
        "I won't describe this.",
        "<think>Hmm.</think>I cannot fulfill this request.",
        '{"caption": "I cannot assist with that."}',
        "Lo siento, no puedo ayudar con eso.",
        "Es tut mir leid, dabei kann ich nicht helfen.",
        "\u62b1\u6b49\uff0c\u6211\u65e0\u6cd5\u63cf\u8ff0\u3002",
    ],
)
def test_a_refusal_is_an_error(text, prompt):
    assert (read(text, prompt).caption, read(text, prompt).error_kind) == (None, "refused")


@pytest.mark.parametrize(
    ("text", "was_cut"),
    [
        (f"<think>{THOUGHT} It might be", True),
        (f"{THOUGHT} It might be", True),
        (f"<think>{THOUGHT}</think>", False),
        (f"<think>{THOUGHT}</think>A red", True),
        ("Sure!", False),
        ("Sure! Here is a caption:", False),
        ("Sure! A red ball that", True),
        ("<|im_end|>", False),
        ("...", False),
        ('{"colour": "red"}', False),
        ('{"caption": "A ball. It is', True),
        ('["ball", "lawn"]', False),
    ],
)
def test_a_reply_without_a_caption_is_an_error(text, was_cut, prompt):
    assert read(text, prompt, was_cut).error_kind == "no_caption"


@pytest.mark.parametrize(
    "text",
    [
        'A sign that says "Sorry, we are closed".',
        "A note reading I'm sorry, I can't help with that.",
        '"Sorry, I can\'t help you" is painted on a wall.',
        "Sorry sign on a shop door.",
        "Sorry, we're closed, says a sign on a door.",
        "I Can't Believe It's Not Butter on a shelf.",
        "Sure deodorant on a shelf.",
        "OK sign made with one hand.",
        "Here is a dog on a sofa.",
        "Thinking man statue in a park.",
        "The user interface of a music player.",
        "Caption contest poster on a wall.",
        "A board shows 3 < 5 and 7 > 2.",
    ],
)
def test_a_true_caption_stays_as_it_is(text, prompt):
    assert read(text, prompt).caption.text == text


def test_the_answer_to_a_users_prompt_keeps_its_paragraphs_and_lists():
    answer = "A **red** ball.\n\n- round\n- shiny"
    assert read(f"Sure! Here is a description:\n\n{answer}", "Describe it.").caption.text == answer
    assert read(answer).caption.text == "A red ball."
