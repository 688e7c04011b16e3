"""What holds for every decoder."""

import pytest
import torch

from ray_caption.models.search.ensemble import Ensemble
from ray_caption.text.vocabulary import END, START
from tests.support.decoders import CAPTIONS, VARIANTS, WORDS, make, teacher_forced


@pytest.mark.parametrize("name_size", [0, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_stepping_equals_teacher_forcing(variant, name_size):
    model, grids, topics = make(variant, name_size)
    encoded = model.encode(grids, topics)
    state, steps = model.start(encoded, 3), []
    for time in range(6):
        words = [[(captions[place % len(captions)] + [END] * 6)[time] for place in range(3)] for captions in CAPTIONS]
        step = model.step(encoded, state, torch.tensor(words).flatten())
        state = step.state
        steps.append(step.log_probabilities.view(3, 3, WORDS))
    for (image, place), logits in teacher_forced(model, grids, topics).items():
        torch.testing.assert_close(torch.stack(steps)[: len(logits), image, place], logits.log_softmax(dim=1))


@pytest.mark.parametrize("name_size", [0, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_gets_a_gradient(variant, name_size):
    # Data-parallel workers would wait for ever on one that does not.
    model, grids, topics = make(variant, name_size)
    torch.cat(list(teacher_forced(model, grids, topics).values())).square().sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_an_ensemble_averages_probabilities():
    (first, grids, topics), (second, *_) = make("simnet"), make("ATT")

    def two_steps(decoder, encoded):
        state = decoder.step(encoded, decoder.start(encoded, 1), torch.full((3,), START)).state
        return decoder.step(encoded, state, torch.tensor([4, 5, 6])).log_probabilities.exp()

    encoded = first.encode(grids, topics), second.encode(grids, topics)
    expected = (two_steps(first, encoded[0]) + two_steps(second, encoded[1])) / 2
    torch.testing.assert_close(two_steps(Ensemble([first, second]), encoded), expected)
