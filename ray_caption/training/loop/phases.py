"""The phases of a run. Each says what it trains, what it learns from, and which settings it reads.

To add one, write its class, put it in PHASES, and add its name to `PhaseName`.
"""

from typing import Any, ClassVar

import torch

from ray_caption.artifacts.training_run import PhaseName
from ray_caption.config.decoders import DecoderSettings
from ray_caption.config.settings import TrainSettings
from ray_caption.errors import InputError
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.objectives import Objective, SelfCritical, TeacherForcing


class Phase:
    """One stretch of training, with its own checkpoint and schedule. It starts from the last phase's best model."""

    name: ClassVar[PhaseName]
    """As `run.json` stores it."""
    title: ClassVar[str]
    epochs_setting: ClassVar[str]
    rate_setting: ClassVar[str]
    other_settings: ClassVar[tuple[str, ...]] = ()
    """Those that no earlier phase reads."""
    own_settings: ClassVar[tuple[str, ...]]
    """The `train` settings that it reads, and some other phase does not."""
    trains_backbone: ClassVar[bool] = False
    has_reward: ClassVar[bool] = False
    """Its progress shows in a reward, and not in the loss."""

    def epochs(self, settings: TrainSettings) -> int:
        return getattr(settings, self.epochs_setting)

    def unread_settings(self) -> set[str]:
        """Those that only other phases read."""
        return {name for phase in PHASES.values() for name in phase.own_settings} - set(self.own_settings)

    def objective(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> Objective:
        return TeacherForcing(task, model)

    def architecture(self, whole: DecoderSettings, settings: TrainSettings) -> DecoderSettings:
        """The parts of the model that this phase trains."""
        return whole

    def loop_settings(self, settings: TrainSettings) -> TrainSettings:
        """The settings as the trainer reads them. Those of later phases are reset, so that they can change freely."""
        phases = list(PHASES.values())
        defaults = {
            name: TrainSettings.model_fields[name].default
            for later in phases[phases.index(self) + 1 :]
            for name in (later.epochs_setting, later.rate_setting, *later.other_settings)
        }
        own = {"epochs": self.epochs(settings), "learning_rate": getattr(settings, self.rate_setting)}
        return settings.model_copy(update=defaults | own | self._fixed_settings())

    def _fixed_settings(self) -> dict[str, Any]:
        return {}


class Frozen(Phase):
    """Teacher forcing on the stored grids."""

    name = "frozen"
    title = "training"
    epochs_setting, rate_setting = "epochs", "learning_rate"
    own_settings = (epochs_setting, rate_setting, "schedule", "half_life", "label_smoothing", "gate_warm_up")

    def architecture(self, whole: DecoderSettings, settings: TrainSettings) -> DecoderSettings:
        held_back = settings.fine_tune_epochs and not settings.visual_attention_first
        return whole.without_visual_attention() if held_back else whole


class FineTuning(Phase):
    """Teacher forcing on pixels, which trains the backbone with the decoder."""

    name = "fine_tuned"
    title = "fine-tuning"
    epochs_setting, rate_setting = "fine_tune_epochs", "fine_tune_rate"
    other_settings = ("fine_tune_layers",)
    own_settings = (epochs_setting, rate_setting, "fine_tune_layers", "half_life", "label_smoothing")
    trains_backbone = True

    def _fixed_settings(self) -> dict[str, Any]:
        return {"schedule": "decay", "gate_warm_up": 0.0}


class SelfCriticalTraining(Phase):
    """The decoder learns from its own captions, rewarded by their CIDEr-D."""

    name = "self_critical"
    title = "self-critical training"
    epochs_setting, rate_setting = "self_critical_epochs", "self_critical_rate"
    other_settings = ("self_critical_samples",)
    own_settings = (epochs_setting, rate_setting, "self_critical_samples")
    has_reward = True

    def objective(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> Objective:
        return SelfCritical(task, model, dtype)

    def _fixed_settings(self) -> dict[str, Any]:
        return {"schedule": "one_cycle", "label_smoothing": 0.0, "gate_warm_up": 0.0}


PHASES: dict[PhaseName, Phase] = {phase.name: phase for phase in (Frozen(), FineTuning(), SelfCriticalTraining())}
"""In the order in which they run."""


def phases_of(settings: TrainSettings) -> list[Phase]:
    """Those that the settings give any epochs."""
    phases = [phase for phase in PHASES.values() if phase.epochs(settings)]
    if not settings.epochs and not (settings.start_from and phases):
        raise InputError("train.epochs can be 0 only with train.start_from, and epochs for a later phase.")
    return phases


def phase_folders(folder: str) -> list[str]:
    """Wherever a phase of this run could be, in order. The last phase is in the run's own folder."""
    *earlier, _ = PHASES
    return [*(f"{folder}.{name}" for name in earlier), folder]
