import pytest
import torch

from ray_caption.models.decoders.attfcn import regulariser
from ray_caption.training.loop.batches import make_batch
from tests.support.decoders import CAPTIONS, SEMANTIC, D, G, linear, make, teacher_forced


def paper(model, grid, topics, words):
    """Eq. 1-11 for one caption, a vector at a time, with torch's own LSTM. Returns the logits and the penalty."""
    settings, E = model.settings, model.embed.weight
    lstm = torch.nn.LSTMCell(G, D).double()
    lstm.weight_ih.data, lstm.weight_hh.data = model.input_gates.weight, model.recurrent_gates.weight
    lstm.bias_ih.data, lstm.bias_hh.data = model.input_gates.bias, torch.zeros(4 * D).double()

    A = [E[topic] for topic in topics]
    if settings.fusion != "attention":
        fused = torch.maximum(*A) if settings.fusion == "max" else linear(model.join, torch.cat(A))

    def attend(query, bilinear, values, record):
        record.append(torch.stack([query @ bilinear.weight @ value for value in values]).softmax(0))
        return sum(weight * value for weight, value in zip(record[-1], values, strict=True))

    h = memory = torch.zeros(D).double()
    logits, alphas, betas = [], [], []
    for t, word in enumerate(words):
        if t == 0:
            x = linear(model.project, grid.mean(0))  # 1
        elif settings.input_attention:
            attended = (
                attend(E[word], model.input_relevance, A, alphas) if settings.fusion == "attention" else fused
            )  # 6
            x = linear(model.input, E[word] + torch.diag(model.input_importance) @ attended)  # 7
        else:
            x = linear(model.input, E[word])
        h, memory = lstm(x, (h, memory))  # 2
        out = h
        if settings.output_attention:
            if settings.fusion == "attention":
                attended = attend(h, model.output_relevance, [a.tanh() for a in A], betas)  # 8
            else:
                attended = fused.tanh()
            out = h + torch.diag(model.output_importance) @ linear(model.to_state, attended)
        logits.append(E @ linear(model.output, out) + model.output_bias)  # 9

    def g(rows):  # 11, with p = 2 and q = 0.5
        return sum(total**2 for total in sum(rows)) ** 0.5 + sum(sum(a**0.5 for a in row) ** 2 for row in rows)

    return torch.stack(logits), sum(g(rows) for rows in (alphas, betas) if rows)


@pytest.mark.parametrize("variant", SEMANTIC)
def test_logits_and_penalty_equal_the_papers_equations(variant):
    model, grids, topics = make(variant)
    penalty = 0
    for (image, place), ours in teacher_forced(model, grids, topics).items():
        logits, own = paper(model, grids[image], topics.words[image], CAPTIONS[image][place][:-1])
        torch.testing.assert_close(ours, logits)
        penalty += own
    ours = model(*make_batch(grids, topics, CAPTIONS)[:4]).penalty
    assert torch.as_tensor(ours).item() == pytest.approx(0.001 * torch.as_tensor(penalty).item(), rel=1e-4)


def test_the_regulariser_has_finite_gradients_at_zero():
    weights = torch.tensor([[1.0, 0, 0], [0, 1, 0]], requires_grad=True)
    regulariser(weights, torch.tensor([0, 0]), count=3, p=2, q=0.5).backward()
    assert weights.grad.isfinite().all() and weights.grad.abs().min() > 0
