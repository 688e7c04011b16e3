import itertools
import math

import pytest
import torch

from ray_caption.config.settings import DecodingSettings, ModelSettings
from ray_caption.models.decoders.interface import Step, Topics
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.models.search.beam_search import beam_search
from ray_caption.models.search.word_rules import WordRules
from ray_caption.text.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from tests.support.tiny import SIZES


def decoding(beams, max_words, keep, **options):
    return DecodingSettings.model_construct(beam_size=beams, max_words=max_words, alternatives=keep - 1, **options)


def random_simnet(vocabulary, images, seed):
    torch.manual_seed(seed)
    model = SimNet(ModelSettings(**SIZES).architecture(), 8, len(vocabulary)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.mul_(4)
    return model, torch.randn(images, 4, 8), torch.randint(4, len(vocabulary), (images, 2))


def stutters(words):
    return any(first == second for first, second in itertools.pairwise(words))


def log_probability(model, grid, topics, tokens):
    encoded = model.encode(grid[None], Topics(topics[None]))
    state, total = model.start(encoded, 1), 0.0
    for word, following in itertools.pairwise([START, *tokens]):
        step = model.step(encoded, state, torch.tensor([word]))
        state, total = step.state, total + float(step.log_probabilities[0, following])
    return total


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_exhaustive_search(seed):
    vocabulary = Vocabulary(["a", "dog", "runs"])
    model, grids, topics = random_simnet(vocabulary, 3, seed)
    allowed = [
        [*vocabulary.ids(words), END]
        for length in (1, 2, 3)
        for words in itertools.product(vocabulary.words, repeat=length)
        if words[-1] != "a" and not stutters(words)
    ]
    found = beam_search(model, model.encode(grids, Topics(topics)), WordRules(vocabulary), decoding(108, 4, 5))
    for image in range(3):
        best = sorted(((log_probability(model, grids[image], topics[image], t), t) for t in allowed), reverse=True)[:5]
        assert [[t for t in row if t != PAD] for row in found.tokens[image].tolist()] == [t for _, t in best]
        assert found.log_probability[image].tolist() == pytest.approx([score for score, _ in best], abs=1e-4)


def test_an_image_gets_the_same_caption_in_any_batch():
    vocabulary = Vocabulary(["a", "on", *(f"word{n}" for n in range(9))])
    model, grids, topics = random_simnet(vocabulary, 24, seed=5)

    def search(images):
        encoded = model.encode(grids[images], Topics(topics[images]))
        return beam_search(model, encoded, WordRules(vocabulary), decoding(3, 8, 2)).tokens.tolist()

    alone = [search([image])[0] for image in range(24)]
    assert len({sum(token != PAD for token in best) for best, _ in alone}) > 1, "captions should end at different steps"
    assert search(list(range(24))) == alone
    assert search([17, 3, 9]) == [alone[17], alone[3], alone[9]]


class Scripted:
    """A decoder whose next-word probabilities are a function of the words so far."""

    vocabulary = Vocabulary(["a", "dog", "on", "sofa", "the", "wet", "dry", "another", "and"])

    def __init__(self, script, nouns=()):
        self.script, self.rules = script, WordRules(self.vocabulary, nouns)

    def start(self, encoded, width):
        return (torch.empty(width, 0, dtype=torch.long),)

    def step(self, encoded, state, words):
        history = torch.cat([state[0], words[:, None]], dim=1)
        chances = [self.script(self.vocabulary.text(row)) for row in history.tolist()]
        table = torch.tensor([[chance.get(token, 1e-6) for token in self.vocabulary.tokens] for chance in chances])
        return Step(table.log(), (history,), {})

    def search(self, beams=3, max_words=8, keep=1, **options):
        return beam_search(self, None, self.rules, decoding(beams, max_words, keep, **options))

    def caption(self, **options):
        return self.vocabulary.text(self.search(**options).tokens[0, 0].tolist())


@pytest.mark.parametrize("beams", [1, 3])
def test_when_the_end_never_wins_the_best_unfinished_caption_is_given(beams):
    decoder = Scripted(lambda text: {"dog": 0.6, "sofa": 0.3, "on": 0.05, "<end>": 1e-9})
    assert decoder.caption(beams=beams, max_words=4, no_repeats=False) == "dog dog dog dog"
    assert decoder.search(beams, 4, no_repeats=False).mean_log_probability().item() == pytest.approx(math.log(0.6))


@pytest.mark.parametrize("special", [UNKNOWN, PAD, START])
def test_special_tokens_are_never_emitted(special):
    token = Scripted.vocabulary.tokens[special]
    decoder = Scripted(lambda text: {token: 0.9, "<end>" if text else "dog": 0.09})
    assert decoder.search().tokens[0, 0].tolist() == [5, END, *[PAD] * 7]


@pytest.mark.parametrize("beams", [1, 3])
def test_no_caption_ends_on_an_article_or_a_preposition(beams):
    script = {
        "": {"a": 1},
        "a": {"dog": 1},
        "a dog": {"on": 1},
        "a dog on": {"<end>": 0.6, "a": 0.4},
        "a dog on a": {"<end>": 0.9, "sofa": 0.1},
    }
    assert Scripted(lambda text: script.get(text, {"<end>": 1})).caption(beams=beams) == "a dog on a sofa"


def test_nor_does_a_caption_that_is_cut_off():
    decoder = Scripted(lambda text: {"the": 0.9, "dog": 0.05, "on": 0.04, "<end>": 0})
    assert decoder.caption(max_words=3, no_repeats=False) == "the the dog"


@pytest.mark.parametrize("beams", [1, 3])
def test_no_three_words_come_twice(beams):
    def script(text):
        if len(words := text.split()) == 7:
            return {"<end>": 1, "sofa": 0.01}
        return [{"a": 1}, {"dog": 1}, {"on": 0.9, "sofa": 0.1}][len(words) % 3] if len(words) < 6 else {"dog": 1}

    assert Scripted(script).caption(beams=beams, no_repeats=False) == "a dog on a dog on dog"
    assert Scripted(script).caption(beams=beams).count("a dog on") == 1


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("a dog on a dog", "a dog on a sofa"),
        ("a dog on the dog", "a dog on the sofa"),
        ("dog on dog", "dog on sofa"),
        ("a dog dog", "a dog sofa"),
        ("a dog on a wet dog", "a dog on a wet sofa"),
        ("a wet dog on a dog", "a wet dog on a sofa"),
        ("a wet dog on a dry dog", "a wet dog on a dry dog"),
        ("a dog on another dog", "a dog on another dog"),
        ("wet dog on a wet dog", "wet dog on a wet sofa"),
        ("a wet dog on a wet", "a wet dog on a wet"),
    ],
)
def test_a_noun_comes_again_only_for_a_second_thing(beams, wanted, written):
    def script(text):
        following = wanted.split()[len(text.split()) :]
        return {"<end>": 1} if not following else {"sofa": 0.1 if len(following) == 1 else 1e-6, following[0]: 0.9}

    decoder = Scripted(script, nouns=["dog", "sofa"])
    options = {"beams": beams, "no_repeats": False}
    assert decoder.caption(**options) == written
    assert decoder.caption(**options, no_echoes=False) == Scripted(script).caption(**options) == wanted


def test_no_word_follows_itself():
    script = {"": {"a": 1}, "a": {"wet": 1}, "a wet": {"wet": 0.9, "dog": 0.1}, "a wet wet": {"dog": 1}}
    decoder = Scripted(lambda text: script.get(text, {"<end>": 1}))
    assert (decoder.caption(), decoder.caption(no_repeats=False)) == ("a wet dog", "a wet wet dog")


@pytest.mark.parametrize(("joint", "second"), [("and", "dry"), ("on", "wet")])
def test_no_word_is_joined_to_itself(joint, second):
    script = {"": {"wet": 1}, "wet": {joint: 1}, f"wet {joint}": {"wet": 0.9, "dry": 0.1}}
    decoder = Scripted(lambda text: script.get(text, {"<end>": 1}))
    assert decoder.caption() == f"wet {joint} {second}"
    assert decoder.caption(no_repeats=False) == f"wet {joint} wet"


def test_no_caption_is_empty():
    assert Scripted(lambda text: {"<end>": 0.99, "dog": 0.01}).caption() == "dog"


def test_a_beam_finds_what_greedy_search_misses():
    script = {"": {"dog": 0.6, "sofa": 0.4}, "dog": {"<end>": 0.4, "on": 0.3, "a": 0.3}, "sofa": {"<end>": 1}}
    decoder = Scripted(lambda text: script.get(text, {}))
    assert (decoder.caption(beams=1), decoder.caption(beams=2)) == ("dog", "sofa")


@pytest.mark.parametrize("penalty", [0.7, 2])
def test_a_length_penalty_finds_the_best_by_its_own_measure(penalty):
    vocabulary = Vocabulary(["dog", "runs"])
    model, grids, topics = random_simnet(vocabulary, 4, seed=1)
    allowed = [[*ids, END] for length in (1, 2, 3) for ids in itertools.product([4, 5], repeat=length)]
    options = decoding(40, 4, 1, length_penalty=penalty, no_repeats=False)
    found = (
        beam_search(model, model.encode(grids, Topics(topics)), WordRules(vocabulary), options).tokens[:, 0].tolist()
    )
    for image, tokens in enumerate(found):
        best = max(allowed, key=lambda t: log_probability(model, grids[image], topics[image], t) / len(t) ** penalty)
        assert [token for token in tokens if token != PAD] == best


def test_a_caption_has_its_least_length():
    assert Scripted(lambda text: {"<end>": 0.9, "dog": 0.1}).caption(min_words=3, no_repeats=False) == "dog dog dog"
