"""The phases of training. Each is a run with one objective, which starts from the best model of the phase before.

To add one, write its class, put it in PHASES, and add it to `PhaseName` and `EPOCHS_SETTING`.
"""

from typing import ClassVar

import torch

from ray_caption.artifacts.training_run import EPOCHS_SETTING, PhaseName
from ray_caption.config.decoders import WARM_UP_SETTINGS, DecoderSettings
from ray_caption.config.settings import TrainSettings
from ray_caption.errors import InputError
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.objectives import Objective, SelfCritical, TeacherForcing
from ray_caption.training.loop.schedule import Schedule


class Phase:
    """What a run trains, what it learns from, and which settings it reads."""

    name: ClassVar[PhaseName]
    """As `run.json` stores it."""
    title: ClassVar[str]
    rate_setting: ClassVar[str]
    own_settings: ClassVar[set[str]]
    """The other `train` settings that it reads, and some other phase does not."""
    trains_backbone: ClassVar[bool] = False
    replays: ClassVar[bool] = False
    """Its rate is high enough to forget a starting model's other subjects."""
    has_reward: ClassVar[bool] = False
    """It learns from a reward, so its labels are not smoothed, and its progress does not show in the loss."""

    def epochs(self, settings: TrainSettings) -> int:
        return getattr(settings, EPOCHS_SETTING[self.name])

    def schedule(self, settings: TrainSettings) -> Schedule:
        rate = getattr(settings, self.rate_setting)
        return Schedule(self._shape(settings), rate, self.epochs(settings), settings.half_life)

    def objective(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> Objective:
        return TeacherForcing(task, model)

    def architecture(self, whole: DecoderSettings, settings: TrainSettings) -> DecoderSettings:
        """The parts of the model that this phase trains."""
        return whole

    def unread_settings(self) -> set[str]:
        """Those that only other phases read. They may change while this one is under way."""
        read = {
            phase: {EPOCHS_SETTING[phase.name], phase.rate_setting, *phase.own_settings} for phase in PHASES.values()
        }
        return set.union(*read.values()) - read[self]

    def _shape(self, settings: TrainSettings) -> str:
        return settings.schedule


class Frozen(Phase):
    """Teacher forcing on the stored grids."""

    name = "frozen"
    title = "training"
    rate_setting = "learning_rate"
    own_settings: ClassVar = {"schedule", "half_life", "label_smoothing", "replay", *WARM_UP_SETTINGS}
    replays = True

    def architecture(self, whole: DecoderSettings, settings: TrainSettings) -> DecoderSettings:
        held_back = settings.fine_tune_epochs and not settings.visual_attention_first
        return whole.without_visual_attention() if held_back else whole


class FineTuning(Phase):
    """Teacher forcing on pixels, which trains the backbone with the decoder."""

    name = "fine_tuned"
    title = "fine-tuning"
    rate_setting = "fine_tune_rate"
    own_settings: ClassVar = {"fine_tune_layers", "half_life", "label_smoothing"}
    trains_backbone = True

    def _shape(self, settings: TrainSettings) -> str:
        return "decay"


class SelfCriticalTraining(Phase):
    """The decoder learns from its own captions, rewarded by their CIDEr-D."""

    name = "self_critical"
    title = "self-critical training"
    rate_setting = "self_critical_rate"
    own_settings: ClassVar = {"self_critical_samples", "self_critical_temperature"}
    has_reward = True

    def objective(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> Objective:
        return SelfCritical(task, model, dtype)

    def _shape(self, settings: TrainSettings) -> str:
        return "one_cycle"


PHASES: dict[PhaseName, Phase] = {phase.name: phase for phase in (Frozen(), FineTuning(), SelfCriticalTraining())}
"""In the order in which they run."""


def phases_of(settings: TrainSettings) -> list[Phase]:
    """Those that the settings give any epochs."""
    phases = [phase for phase in PHASES.values() if phase.epochs(settings)]
    if not settings.epochs and not (settings.start_from and phases):
        raise InputError("train.epochs can be 0 only with train.start_from, and epochs for a later phase.")
    return phases
