import pytest
import torch
from torch.nn.utils.rnn import unpack_sequence

from benchmarks import textbook
from ray_caption.data.vocabulary import END, START
from ray_caption.learning.batches import make_batch, summed_loss
from ray_caption.models.simnet import SimNet
from ray_caption.settings import ModelSettings

G, E, D, CHANNELS, WORDS = 7, 5, 6, 9, 13
CAPTIONS = [
    [[START, 4, 5, END], [START, 6, 7, 8, 9, 10, END]],
    [[START, 11, END]],
    [[START, 12, 4, 4, END], [START, 5, END], [START, 9, 8, 7, 6, END]],
]


def make(layer_norm=False):
    torch.manual_seed(0)
    sizes = {"visual_attention_size": 4, "topic_attention_size": 3, "layer_norm": layer_norm}
    model = SimNet(ModelSettings(grid_size=G, embedding_size=E, hidden_size=D, **sizes), CHANNELS, WORDS)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    return model.double().eval(), torch.randn(3, 4, CHANNELS).double(), torch.randint(4, WORDS, (3, 2))


def paper_logits(model, grid, topics, words, layer_norm):
    """Eq. 1-18 for one caption, a vector at a time, with torch's own LSTM."""

    def linear(layer, x):
        return layer.weight @ x + layer.bias

    def attend(attention, values, h):
        scores = [
            linear(attention.weigh, torch.tanh(linear(attention.key, v) + linear(attention.query, h))) for v in values
        ]
        return sum(weight * v for weight, v in zip(torch.softmax(torch.cat(scores), 0), values, strict=True))

    def score(key, x, h):
        shared = model.topic_attention
        return linear(shared.weigh, torch.tanh(linear(shared.query, h) + linear(key, x)))

    lstm = torch.nn.LSTMCell(G + E, D).double()
    lstm.weight_ih.data = torch.cat([model.recurrent_gates.weight[:, :G], model.word_gates.weight], dim=1)
    lstm.weight_hh.data = model.recurrent_gates.weight[:, G:]
    lstm.bias_ih.data, lstm.bias_hh.data = model.word_gates.bias, torch.zeros(4 * D).double()

    V = [torch.relu(linear(model.project, cell)) for cell in grid]  # 1
    if layer_norm:
        V = [
            (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() * model.normalise.weight + model.normalise.bias
            for v in V
        ]
    T = [model.embed.weight[topic] for topic in topics]
    h = memory = torch.zeros(D).double()
    logits = []
    for word in words:
        z = attend(model.input_attention, V, h)  # 2-4
        h, memory = lstm(torch.cat([z, model.embed.weight[word]]), (h, memory))  # 5
        r = torch.tanh(linear(model.visual, attend(model.output_attention, V, h)))  # 6-8
        q = attend(model.topic_attention, T, h)  # 10-12
        s = torch.tanh(model.context.weight[:, :E] @ q + model.context.weight[:, E:] @ h + model.context.bias)  # 13
        gamma = torch.sigmoid(score(model.context_key, s, h) - score(model.visual_key, r, h))  # 14, 16, 17
        logits.append(linear(model.output, gamma * s + (1 - gamma) * r))  # 15, 18
    return torch.stack(logits)


def teacher_forced(model, grids, topics):
    """Each caption's logits, under its image and its place among the image's captions."""
    batch = make_batch(grids, topics, CAPTIONS)
    logits = model(batch.grids, batch.topics, batch.words, batch.rows)
    places = [divmod(slot, batch.rows.width) for slot in batch.rows.slots.tolist()]
    return dict(zip(places, unpack_sequence(batch.words._replace(data=logits)), strict=True))


@pytest.mark.parametrize("layer_norm", [False, True])
def test_logits_equal_the_papers_equations(layer_norm):
    model, grids, topics = make(layer_norm)
    logits = teacher_forced(model, grids, topics)
    assert len(logits) == 6
    for (image, place), ours in logits.items():
        expected = paper_logits(model, grids[image], topics[image], CAPTIONS[image][place][:-1], layer_norm)
        torch.testing.assert_close(ours, expected)


def test_loss_and_gradient_equal_the_textbook_loops():
    model, grids, topics = make(layer_norm=True)
    model, grids = model.float(), grids.float()
    ours = summed_loss(model, make_batch(grids, topics, CAPTIONS), 0.1)
    theirs = textbook.summed_loss(model, grids, topics, CAPTIONS, 0.1)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_stepping_equals_teacher_forcing():
    model, grids, topics = make()
    encoded = model.encode(grids, topics)
    state, steps = model.start(encoded, 3), []
    for time in range(6):
        words = [[(captions[place % len(captions)] + [END] * 6)[time] for place in range(3)] for captions in CAPTIONS]
        step = model.step(encoded, state, torch.tensor(words).flatten())
        state = step.state
        steps.append(step.log_probabilities.view(3, 3, WORDS))
    for (image, place), logits in teacher_forced(model, grids, topics).items():
        torch.testing.assert_close(torch.stack(steps)[: len(logits), image, place], logits.log_softmax(dim=1))


def test_each_image_has_its_own_gate_and_attention():
    model, grids, topics = make()
    encoded = model.encode(grids, topics)
    attention = model.step(encoded, model.start(encoded, 1), torch.full((3,), START)).attention
    assert len(attention["gate"].unique()) == 3
    for name in ("input", "output", "topic"):
        torch.testing.assert_close(attention[name].sum(dim=1), torch.ones(3).double())
        assert not torch.allclose(attention[name][0], attention[name][1])


def test_every_weight_gets_a_gradient():
    model, grids, topics = make(layer_norm=True)
    torch.cat(list(teacher_forced(model, grids, topics).values())).square().sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
