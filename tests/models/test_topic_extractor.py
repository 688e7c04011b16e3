import torch

from ray_caption.models.topic_extractor import TopicExtractor, best_topics, noisy_or_loss


def test_the_loss_is_the_cross_entropy_of_a_noisy_or():
    torch.manual_seed(0)
    extractor, grids, present = TopicExtractor(6, 4), torch.randn(3, 2, 6), torch.rand(3, 4) > 0.5
    chance = 1 - (1 - extractor.cell(grids).sigmoid()).prod(dim=1)
    expected = torch.nn.functional.binary_cross_entropy(chance, present.float(), reduction="none")
    torch.testing.assert_close(noisy_or_loss(extractor(grids), present), expected)
    torch.testing.assert_close(best_topics(extractor(grids), 9)[0], chance.sort(descending=True).values)


def test_an_untrained_extractor_predicts_the_prior():
    extractor = TopicExtractor(6, 3)
    extractor.start_at_prior(torch.tensor([0.001, 0.9, 0.2]), cells=49)
    chances, words = best_topics(extractor(torch.randn(1, 49, 6)), 3)
    assert words.tolist() == [[1, 2, 0]]
    torch.testing.assert_close(chances, torch.tensor([[0.9, 0.2, 0.001]]))


def test_extreme_evidence_has_finite_gradients():
    evidence = torch.tensor([0.0, 1e-30, 1e4] * 2, requires_grad=True)
    noisy_or_loss(evidence, torch.tensor([True] * 3 + [False] * 3)).sum().backward()
    assert evidence.grad.isfinite().all()
