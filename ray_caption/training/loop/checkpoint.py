"""A checkpoint: one safetensors file with the decoder, the optimiser and the run's record, so they always agree."""

from collections import defaultdict

import safetensors.torch
import torch
from torch import Tensor

from ray_caption.artifacts.training_run import HOW_TO_RESTART, TrainingRun
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.training.loop.step import TrainStep


def save_checkpoint(path: str, train_step: TrainStep, run: TrainingRun) -> None:
    decoder, optimizer = train_step.network, train_step.optimizer
    tensors = {f"decoder/{name}": value for name, value in decoder.state_dict().items()}
    for name, parameter in decoder.named_parameters():
        tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state[parameter].items()}
    tensors |= {f"scaler/{name}": torch.tensor(value) for name, value in train_step.scaler.state_dict().items()}
    tensors["run"] = torch.frombuffer(bytearray(run.to_bytes()), dtype=torch.uint8)
    files.write_bytes(path, safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()}))


def restore_checkpoint(path: str, train_step: TrainStep) -> TrainingRun | None:
    """Load the checkpoint, if there is one, and return its record."""
    if files.stat(path) is None:
        return None
    try:
        tensors = safetensors.torch.load(files.read_bytes(path))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). {HOW_TO_RESTART}") from None
    run = TrainingRun.from_bytes(tensors.pop("run").numpy().tobytes(), path)
    decoder, optimizer, scaler = train_step.network, train_step.optimizer, {}
    parameters = {name: (position, value) for position, (name, value) in enumerate(decoder.named_parameters())}
    weights: dict[str, Tensor] = {}
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for label, value in tensors.items():
        owner, name, *key = label.split("/")
        if owner == "decoder":
            weights[name] = value
        elif owner == "scaler":
            scaler[name] = value.item()
        else:
            # A fused optimiser takes each moment to be laid out as its weights are, and files know one layout only.
            position, parameter = parameters[name]
            moments[position][key[0]] = torch.empty_like(parameter).copy_(value) if value.ndim else value
    decoder.load_state_dict(weights)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    if scaler:
        train_step.scaler.load_state_dict(scaler)
    return run
