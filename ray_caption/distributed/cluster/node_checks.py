"""Trying one node of each kind, as `check` does."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_caption.artifacts.backbone_files import BackboneFiles, Preprocessing
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.prompted.base import PromptedCaptioner
from ray_caption.config.settings import UrlSettings
from ray_caption.distributed.cluster.elastic import ElasticPool
from ray_caption.distributed.cluster.gpus import gpu_problem
from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.scope import current_limits
from ray_caption.distributed.cluster.sizing import size_inference
from ray_caption.errors import RayCaptionError
from ray_caption.images.decoding import blank_jpeg
from ray_caption.images.loading import load_pixels
from ray_caption.progress import counted
from ray_caption.storage import files
from ray_caption.text.prompts import DEFAULT_PROMPT

_LIBRARIES = ("torch", "timm", "pyarrow", "numpy", "pillow", "pydantic")
_MIN_COSINE = 0.99
_ANY_SQUARE = Preprocessing(size=32, interpolation="bilinear", mean=[], std=[])
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class NodeCheck:
    """What a worker is to try."""

    versions: dict[str, str]
    """The driver's."""
    uris: list[str]
    """A few of the job's images."""
    markers: list[str]
    """A file of the driver's in each folder that the job writes to."""
    backbone: BackboneFiles | None
    prompted: Sequence[PromptedCaptioner] = ()
    """The job's hf:, openai: and python: models."""
    urls: UrlSettings | None = None

    def run(self, has_gpu: bool, job_has_gpus: bool = False) -> list[str]:
        """Returns a sentence for each problem."""
        steps: list[Callable[[], None]] = [self._compare_versions, self._read_images, self._write]
        steps += [self._compare_grids] if has_gpu else []
        # A model that the job would run on GPUs may be too large for a CPU node.
        models = [model for model in self.prompted if has_gpu or not (job_has_gpus and model.needs.uses_gpu)]
        steps += [functools.partial(_try_model, model, has_gpu) for model in models]
        problems = []
        for step in steps:
            try:
                step()
            except RayCaptionError as error:
                problems.append(str(error))
        return problems

    def _compare_versions(self) -> None:
        own = library_versions()
        others = [f"{name} {own[name]}, not {wanted}" for name, wanted in self.versions.items() if own[name] != wanted]
        if others:
            raise RayCaptionError(f"It has {'; '.join(others)} as the head has. Use one image for all nodes.")

    def _read_images(self) -> None:
        """One bad photo only gets an error row, so it is no problem."""
        errors = load_pixels(self.uris, _ANY_SQUARE, self.urls)[1] if self.uris else []
        if errors and len(errors) == len(self.uris):
            raise RayCaptionError(f"It can read none of the first images. Check its mounts and its role. {errors[0]}")

    def _write(self) -> None:
        """A node's own disk may have a folder of the right name, but it will not have the marker."""
        for marker in self.markers:
            folder, own = files.parent(marker), f"{marker}-{secrets.token_hex(4)}"
            try:
                files.read_bytes(marker)
                files.write_bytes(own, b"")
                files.delete(own)
            except OSError as error:
                raise RayCaptionError(
                    f"It cannot write to {folder} ({error}). Use s3:// or a shared mount, and check its role."
                ) from None

    def _compare_grids(self) -> None:
        import torch

        from ray_caption.captioners.encoding.grid_encoder import torch_encoder

        if problem := gpu_problem():
            raise RayCaptionError(problem)
        if self.backbone is None:
            return
        size = self.backbone.spec.preprocessing.size
        pixels = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
        if self.uris:
            pixels = np.concatenate([pixels, load_pixels(self.uris, self.backbone.spec.preprocessing, self.urls)[0]])
        on_gpu = torch_encoder(self.backbone, torch.device("cuda"), torch.float16)(pixels).grids().cpu()
        on_cpu = torch_encoder(self.backbone, torch.device("cpu"), torch.float32)(pixels).grids()
        cosine = float(torch.cosine_similarity(on_gpu.flatten(1).float(), on_cpu.flatten(1).float()).min())
        if not cosine >= _MIN_COSINE:
            raise RayCaptionError(
                f"Its GPU's grids have a cosine of only {cosine:.3f} to the CPU's. Set the precision to float32."
            )


def _try_model(model: PromptedCaptioner, has_gpu: bool) -> None:
    """Loading it, or asking its server, raises if the job would stop. Any answer will do."""
    device = "cuda" if has_gpu and model.needs.uses_gpu else "cpu"
    model.build(DeviceConfig(device, model.precision_on(device)))([blank_jpeg()], [DEFAULT_PROMPT])


def library_versions() -> dict[str, str]:
    """Without the build's name, as the head may well have a torch for CPUs. Ray checks its own and Python's."""
    versions = dict.fromkeys(_LIBRARIES, "missing")
    for name in versions:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name).partition("+")[0]
    return versions


def check_nodes(
    uris: list[str],
    folders: list[str],
    backbone: BackboneFiles | None,
    prompted: Sequence[PromptedCaptioner],
    urls: UrlSettings,
) -> dict[str, list[str]]:
    """The problems of each kind of node, by its description. A cluster without workers is first asked for one."""
    ElasticPool(lambda nodes: size_inference(nodes, 1, workers=1)).wait_for_pool()
    kinds = {_describe(node["Resources"]): node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]}
    with _markers(folders) as markers:
        check = ray.put(NodeCheck(library_versions(), uris, markers, backbone, prompted, urls))
        run: Any = ray.remote(num_cpus=0, max_retries=0)(lambda check, *gpus: check.run(*gpus))
        answers = {}
        with_gpu = {kind for kind, node in kinds.items() if "GPU" in node["Resources"] and current_limits().gpus != 0}
        for kind, node in kinds.items():
            has_gpu = kind in with_gpu
            here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            placed = run.options(scheduling_strategy=here, num_gpus=int(has_gpu))
            answers[kind] = placed.remote(check, has_gpu, bool(with_gpu))
        return {kind: _problems(answer) for kind, answer in answers.items()}


def _describe(resources: dict[str, float]) -> str:
    cards = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    gpus = f" and {counted(int(resources['GPU']), ' '.join([*cards, 'GPU']))}" if "GPU" in resources else ""
    return f"A node with {counted(int(resources['CPU']), 'CPU')}{gpus}"


def _problems(answer: Any) -> list[str]:
    try:
        with translate_ray_errors():
            if ray.wait([answer], timeout=_PATIENCE_SECONDS)[0]:
                return ray.get(answer)
    except RayCaptionError as error:
        return [str(error)]
    return [f"It gave no answer in {_PATIENCE_SECONDS} seconds. Another job may hold its GPUs."]


@contextmanager
def _markers(folders: list[str]) -> Iterator[list[str]]:
    paths = [files.join(folder, f"_check-{secrets.token_hex(8)}") for folder in folders]
    try:
        for path in paths:
            files.write_bytes(path, b"")
        yield paths
    finally:
        for path in paths:
            files.delete(path)
