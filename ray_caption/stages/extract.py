"""The `extract` command."""

import functools
from typing import Any

from ray_caption.artifacts.batch_run import BatchRun, next_run_id
from ray_caption.artifacts.model_folder import StoredModel, load_model_with_extractor
from ray_caption.artifacts.provenance import runs_with_swaps
from ray_caption.artifacts.workdir import FeatureSet, TopicSet, WorkDir
from ray_caption.batch.devices import check_precision
from ray_caption.batch.indexes import index_containers
from ray_caption.batch.job import MainPass, list_images
from ray_caption.batch.plan import Target
from ray_caption.batch.predictor import ImageWork
from ray_caption.batch.staging import Staging
from ray_caption.captioners.features import FeatureSpec, choose_backbone
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import ExtractSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.finding import Source
from ray_caption.sources.listing import Listing
from ray_caption.storage import files, lock


@lists_settings(ExtractSettings)
def extract(workdir: files.PathLike, **settings: Any) -> BatchRun:
    """Store a feature grid for each image of the corpus that lacks one. With `model`, store its topics too.

    Args:
        workdir: A work folder that `prepare` made.

    Returns:
        This run's counts, such as `succeeded` and `failed`. A bad image only gets an error row.

    Raises:
        InputError: The folder, the backbone or a setting is wrong.
        TemporaryError: Storage or the cluster failed. Finished grids are kept, and the same call resumes.
    """
    return run_extract(workdir, parse(ExtractSettings, settings), RayExecutor())


def run_extract(workdir: files.PathLike, settings: ExtractSettings, executor: Executor) -> BatchRun:
    folder = WorkDir.open(workdir)
    model = load_model_with_extractor(settings.model) if settings.model else None
    backbone = choose_backbone(folder, settings, model)
    features = FeatureSet(backbone=backbone.spec)
    if settings.precision in ("bfloat16", "int8"):
        features = features.model_copy(update={"precision": settings.precision})
    tables = [folder.features(features.id)]
    indexer = functools.partial(index_containers, folder.path, settings.max_bytes, executor.map)
    listing = Listing([Source("list", folder.corpus_path)], indexer, check_changes=True, respell=False)
    with ray_scope(), lock.hold(tables[0].folder) as confirm_lock, list_images(listing, head_start=True) as plan:
        calibration = _calibration(folder, features, model, executor) if features.precision == "int8" else None
        spec = FeatureSpec(backbone, settings.precision, model, calibration)
        features.save(folder.description_path("features", features.id))
        topics_id = folder.borrow_extractor(features.id, model, settings.model or "") if model else None
        tables += [folder.topics(topics_id)] if topics_id else []
        run_id = next_run_id(tables)
        staging = Staging(tables[0], run_id, large_column="grid")
        work = ImageWork("Extracting", tables[0].folder, spec, settings, staging=staging)
        with staging.cleared():
            for table in tables:
                plan.compare(Target(table, settings.retry_failed))
            main = MainPass(work, plan, run_id, confirm_lock)
            main.run(executor)
            main.close()
        folder.set_latest("features", features.id)
        if topics_id:
            path = folder.description_path("topics", topics_id)
            TopicSet.load(path).model_copy(update={"swaps": runs_with_swaps(tables[0].folder)}).save(path)
            folder.set_latest("topics", topics_id)
            log.info("The topics are those of %s, so `topics` need not be run.", settings.model)
    return main.record


def _calibration(folder: WorkDir, features: FeatureSet, model: StoredModel | None, executor: Executor) -> bytes:
    """An int8 feature set keeps its first calibration, so that later images are rounded alike."""
    path = folder.calibration_path(features.id)
    if files.stat(path):
        return files.read_bytes(path)
    check_precision("int8", executor.device)
    if model and model.calibration:
        calibration = model.calibration
    else:
        from ray_caption.training.finishing.calibration import calibrate_backbone

        uris = [image.uri for image in folder.corpus() if image.split == "train"]
        try:
            calibration = calibrate_backbone(folder, features.backbone, uris, executor.call)
        except ValueError as error:
            raise InputError(f"{features.backbone.name} cannot run in int8. {error} Use another precision.") from None
    files.write_bytes(path, calibration)
    return calibration
