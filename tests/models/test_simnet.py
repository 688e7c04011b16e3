import pytest
import torch

from ray_caption.models.decoders.interface import replay
from ray_caption.text.vocabulary import START
from ray_caption.training.loop.batches import make_batch, summed_loss
from tests.support import textbook
from tests.support.decoders import CAPTIONS, SIMNETS, TABLE_3, D, E, G, linear, make, teacher_forced


def paper_logits(model, grid, topics, words):
    """Eq. 1-18 for one caption, a vector at a time, with torch's own LSTM."""

    settings = model.settings

    def attend(attention, values, h):
        scores = [
            linear(attention.weigh, torch.tanh(linear(attention.key, v) + linear(attention.query, h))) for v in values
        ]
        return sum(weight * v for weight, v in zip(torch.softmax(torch.cat(scores), 0), values, strict=True))

    def score(key, x, h):
        shared = model.topic_attention if settings.shared_scorer and settings.topic_attention else model.own_scorer
        return linear(shared.weigh, torch.tanh(linear(shared.query, h) + linear(key, x)))

    lstm = torch.nn.LSTMCell(G + E, D).double()
    lstm.weight_ih.data = torch.cat([model.recurrent_gates.weight[:, :G], model.word_gates.weight], dim=1)
    lstm.weight_hh.data = model.recurrent_gates.weight[:, G:]
    lstm.bias_ih.data, lstm.bias_hh.data = model.word_gates.bias, torch.zeros(4 * D).double()

    V = [torch.relu(linear(model.project, cell)) for cell in grid]  # 1
    if settings.layer_norm:
        V = [
            (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() * model.normalise.weight + model.normalise.bias
            for v in V
        ]
    T = [model.embed.weight[topic] for topic in topics]
    h = memory = torch.zeros(D).double()
    logits = []
    for word in words:
        z = attend(model.input_attention, V, h) if settings.input_attention else sum(V) / len(V)  # 2-4
        h, memory = lstm(torch.cat([z, model.embed.weight[word]]), (h, memory))  # 5
        q = attend(model.topic_attention, T, h) if settings.topic_attention else None  # 10-12
        r = (
            torch.tanh(linear(model.visual, attend(model.output_attention, V, h)))
            if settings.output_attention
            else None
        )
        if q is None:
            s = torch.tanh(linear(model.context, h))
        elif r is None and settings.gate == "learned":  # Section 5: the gate "now merges q and h"
            s, r = q, torch.tanh(linear(model.context, h))
        else:
            s = torch.tanh(model.context.weight[:, :E] @ q + model.context.weight[:, E:] @ h + model.context.bias)  # 13
        if r is not None:
            gamma = settings.gate
            if gamma == "learned":
                gamma = score(model.context_key, s, h) - score(model.visual_key, r, h)  # 16, 17
                gamma = torch.sigmoid(gamma / settings.gate_temperature)  # 14
            s = gamma * s + (1 - gamma) * r  # 15
        logits.append(linear(model.output, s))  # 18
    return torch.stack(logits)


@pytest.mark.parametrize("variant", SIMNETS)
def test_logits_equal_the_papers_equations(variant):
    model, grids, topics = make(variant)
    logits = teacher_forced(model, grids, topics)
    assert len(logits) == 6
    for (image, place), ours in logits.items():
        torch.testing.assert_close(
            ours, paper_logits(model, grids[image], topics.words[image], CAPTIONS[image][place][:-1])
        )


def test_the_rows_of_table_3_have_their_parts_and_no_others():
    def parts(variant):
        model, grids, topics = make(variant)
        encoded = model.encode(grids, topics)
        attention = model.step(encoded, model.start(encoded, 1), torch.full((3,), START)).attention
        return " ".join(sorted(name for name, weights in attention.items() if len(weights.unique()) > 1))

    expected = [
        "",
        "input",
        "output",
        "input output",
        "topic",
        "gate topic",
        "input output topic",
        "gate input output topic",
    ]
    assert list(map(parts, TABLE_3)) == expected


def test_loss_and_gradient_equal_the_textbook_loops():
    model, grids, topics = make()
    model, grids = model.float(), grids.float()
    ours = summed_loss(model, make_batch(grids, topics, CAPTIONS), 0.1)
    theirs = textbook.summed_loss(model, grids, topics, CAPTIONS, 0.1)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["simnet", "own scorer", "topic-gate"])
def test_the_penalty_frees_a_gate_that_is_stuck(variant):
    def open_share(**penalty):
        """The share of words at which both sides have a say, after training from a gate that is all but shut."""
        model, grids, topics = make(variant)
        model.settings = model.settings.model_copy(update=penalty)
        scorer = model.own_scorer or model.topic_attention
        for key, sign in [(model.context_key, 1), (model.visual_key, -1)]:
            key.bias.data.fill_(3 * sign)
        scorer.weigh.weight.data.fill_(8)
        optimizer, batch = torch.optim.Adam(model.parameters(), 0.03), make_batch(grids, topics, CAPTIONS)
        for _ in range(150):
            optimizer.zero_grad()
            summed_loss(model, batch, 0.1).backward()
            optimizer.step()
        gates = replay(model, model.encode(grids, topics), torch.tensor([own[0][1:3] for own in CAPTIONS]))["gate"]
        return ((gates > 0.05) & (gates < 0.95)).float().mean()

    assert open_share(gate_penalty=0) < 0.5 and open_share() == 1


def test_each_image_has_its_own_gate_and_attention():
    model, grids, topics = make()
    encoded = model.encode(grids, topics)
    attention = model.step(encoded, model.start(encoded, 1), torch.full((3,), START)).attention
    assert len(attention["gate"].unique()) == 3
    for name in ("input", "output", "topic"):
        torch.testing.assert_close(attention[name].sum(dim=1), torch.ones(3).double())
        assert not torch.allclose(attention[name][0], attention[name][1])
