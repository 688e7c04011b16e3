import random

import pytest
import torch

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.model_folder import describe_model, load_model
from ray_caption.artifacts.training_run import TrainingRun, own_model_folder
from ray_caption.config.settings import DecodingSettings
from ray_caption.metrics.reward import CiderReward
from ray_caption.metrics.scores import cider_by_image
from ray_caption.models.decoders.interface import Step
from ray_caption.models.search.sampling import sample
from ray_caption.models.search.word_rules import WordRules
from ray_caption.text.vocabulary import END, PAD, START, Vocabulary
from ray_caption.training.loop import objectives, validation
from tests.support.tiny import SIZES


def test_the_reward_is_the_toolkits_cider_d():
    chance = random.Random(0)

    def sentence():
        return chance.choices("abcdefg", k=chance.randint(1, 14))

    references = [[sentence() for _ in range(chance.randint(1, 5))] for _ in range(40)]
    captions, reward = [sentence() for _ in references], CiderReward(references)
    expected = cider_by_image(list(map(" ".join, captions)), [list(map(" ".join, own)) for own in references])
    ours = [reward([caption], own)[0] for caption, own in zip(captions, references, strict=True)]
    assert ours == pytest.approx(expected.tolist()) and max(ours) > 0.5


def test_the_end_token_is_rewarded(train, monkeypatch):
    seen = []

    class Noting(CiderReward):
        def __call__(self, *texts):
            seen.append(texts)
            return super().__call__(*texts)

    monkeypatch.setattr(objectives, "CiderReward", Noting)
    train(epochs=2, self_critical_epochs=1)
    assert {reference[-1] for _, references in seen for reference in references} == {"<end>"}
    assert all(caption[-1] == "<end>" or len(caption) == 20 for captions, _ in seen for caption in captions)


class Fixed:
    chances = (0.1, 0.1, 0.3, 0.1, 0.1, 0.2, 0.1)

    def start(self, encoded, width):
        return (torch.zeros(2000),)

    def step(self, encoded, state, words):
        return Step(torch.tensor(self.chances).log().repeat(len(words), 1), state, {})


def test_training_draws_every_word_by_its_probability():
    torch.manual_seed(0)
    by_image = objectives.draw_captions(Fixed(), None, 5)
    captions = [caption for own in by_image for caption in own]
    assert {len(own) for own in by_image} == {5} and {caption[0] for caption in captions} == {START}
    words = torch.tensor([word for caption in captions for word in caption[1:]])
    assert (words.bincount() / len(words)).tolist() == pytest.approx(Fixed.chances, abs=0.02)
    assert all(END not in caption[:-1] and (caption[-1] == END or len(caption) == 21) for caption in captions)


def test_samples_follow_the_probabilities_and_the_rules():
    vocabulary = Vocabulary(["a", "dog", "cat"])
    decoding = DecodingSettings(max_words=8, no_repeats=False)
    drawn = sample(Fixed(), None, WordRules(vocabulary), decoding, range(2000)).tokens[:, 0]
    assert (drawn[:, 0].bincount() / 2000).tolist() == pytest.approx([0, 0, 0, 0, 0.25, 0.5, 0.25], abs=0.03)
    for row in drawn.tolist():
        words = row[: row.index(END)] if END in row else row
        assert min(words) >= 4 and words[-1] != 4 and set(row[len(words) + 1 :]) <= {PAD}


@pytest.mark.parametrize("decoder", ["simnet", "attfcn"])
def test_rewards_alone_teach_a_half_trained_model(train, work, decoder):
    settings = {"model": SIZES | {"decoder": decoder}, "epochs": 6, "learning_rate": 0.01, "patience": 99}
    before = train(**settings)
    steps = []
    train(lambda _, total: steps.append(total), **settings, self_critical_epochs=30, self_critical_rate=0.01)
    assert set(steps) == {90}, "the first phase is kept"
    assert describe_model(own_model_folder(f"{work}/runs/default")).cider == before.validation_cider
    epochs = TrainingRun.load(f"{work}/runs/default.self_critical/run.json").epochs
    assert epochs[-1].reward > 1.4 * epochs[0].reward
    with pytest.raises(InputError, match="ends with self-critical training"):
        train(pytest.fail, **settings)


@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize(("scores", "phase"), [([0.2, 0.5, 0.4], "frozen"), ([0.2, 0.5, 0.6], "self_critical")])
def test_the_best_of_all_phases_is_the_runs_model(train, work, monkeypatch, added_later, scores, phase):
    remaining = iter(scores)
    monkeypatch.setattr(validation, "cider", lambda captions, references: next(remaining))
    if added_later:
        train(epochs=2)
    trained = train(epochs=2, self_critical_epochs=1)
    assert (trained.model, trained.phase, trained.validation_cider) == (
        f"{work}/runs/default/model",
        phase,
        max(scores),
    )
    model = load_model(trained.model)
    assert model.confidence and model.calibration and model.id in (work / "runs/default/model/README.md").read_text()
    names = ("default", "default.self_critical") if added_later else ("default.frozen", "default")
    own = {
        each.description.cider: each.id for each in (load_model(own_model_folder(f"{work}/runs/{n}")) for n in names)
    }
    assert list(own) == scores[1:] and own[max(scores)] == model.id
    assert ray_caption.status(work)["runs"]["default"]["validation_cider"] == max(scores)
    assert train(pytest.fail, epochs=2, self_critical_epochs=1) == trained

    remaining = iter([0.9])
    longer = train(epochs=2, self_critical_epochs=2)
    assert (longer.phase, longer.best_epoch, longer.validation_cider) == ("self_critical", 2, 0.9)
    remaining = iter([0.1])
    assert train(epochs=2, self_critical_epochs=1, overwrite=True).validation_cider == 0.5


def test_a_later_phase_records_the_settings_as_they_were_given(train, work):
    train(epochs=2, learning_rate=0.01, self_critical_epochs=1)
    first, last = (TrainingRun.load(f"{work}/runs/{name}/run.json") for name in ("default.frozen", "default"))
    assert first.train == last.train and (last.train.epochs, last.train.learning_rate) == (2, 0.01)
    assert ray_caption.status(work)["runs"]["default"]["planned_epochs"] == 1


def test_it_resumes_exactly(train, work):
    settings, steps = {"epochs": 2, "self_critical_epochs": 2, "checkpoint_minutes": 0, "precision": "float32"}, []

    def stop(step, _):
        steps.append(step)
        if len(steps) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(stop, name="broken", **settings)
    for name in ("broken", "unbroken"):
        train(name=name, **settings)
    broken, unbroken = (load_model(own_model_folder(f"{work}/runs/{name}")) for name in ("broken", "unbroken"))
    assert broken.weights == unbroken.weights


def test_after_fine_tuning_it_reads_the_tuned_backbone_and_leaves_it_alone(train, work):
    train(epochs=1, fine_tune_epochs=1, fine_tune_rate=1e-3, self_critical_epochs=1)
    last = load_model(own_model_folder(f"{work}/runs/default"))
    tuned = load_model(str(work / "runs/default.fine_tuned/model"))
    assert last.tuned_backbone().weights == tuned.tuned_backbone().weights and last.id != tuned.id
    assert set(ray_caption.status(work)["runs"]) == {"default.frozen", "default.fine_tuned", "default"}
