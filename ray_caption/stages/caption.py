"""The `caption` command."""

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ray_caption.batch.job import list_images, run_job
from ray_caption.batch.plan import Target
from ray_caption.batch.runs import Run, next_run_id
from ray_caption.data.sources import Listing, find_source
from ray_caption.distributed.scope import ray_scope
from ray_caption.distributed.work import ImageWork, index_containers
from ray_caption.errors import InputError
from ray_caption.models.backbone_files import fetch_pinned_backbone
from ray_caption.models.folder import CALIBRATION_FILE, STARTER_MODEL, StoredModel, bundled_models, load_model
from ray_caption.progress import log
from ray_caption.settings import CaptionSettings, DecodingSettings, differences, parse
from ray_caption.stages.output import RECIPE_FILE, Recipe, caption_table, model_copy_folder
from ray_caption.storage import files, lock
from ray_caption.storage.tables import CAPTIONS, PartTable


def caption(input: files.PathLike | Sequence[files.PathLike], output: files.PathLike, **settings: Any) -> Run:
    """Give each image of the input exactly one row in the output. Running it again does only what is left."""
    chosen = parse(CaptionSettings, {**settings, "input": input, "output": output})
    if not chosen.input:
        raise InputError("There is nothing to caption. Name the images in caption.input.")
    if chosen.prune and (chosen.limit or chosen.split):
        raise InputError("--prune needs the whole input, so it cannot go with --limit or a split.")
    folder = files.resolve(output)
    listing = Listing(
        [find_source(name) for name in chosen.input],
        functools.partial(index_containers, folder, chosen.max_bytes),
        exclude=folder,
        split=chosen.split,
        limit=chosen.limit,
        check_changes=chosen.check_changes,
    )
    with ray_scope(), lock.hold(folder) as confirm_lock:
        old_table = caption_table(folder)
        run_id = next_run_id([old_table])
        # An output without rows has nothing to mix with.
        kept = bool(old_table.parts()) and not chosen.overwrite
        stored = _stored_recipe(folder) if kept else None
        recipe, model = _choose_recipe(folder, chosen, stored, run_id)
        if chosen.precision == "int8" and model.calibration is None:
            raise InputError(f"The model has no {CALIBRATION_FILE}, so it cannot run in int8. Leave out --precision.")
        table = PartTable(
            folder, _fit_columns(old_table, listing.extras) if kept else pa.schema([*CAPTIONS, *listing.extras])
        )
        with list_images(listing) as plan:
            # Whatever can refuse the job comes before the first change to the folder.
            backbone = fetch_pinned_backbone(model.description.backbone)
            for part in [] if kept else old_table.parts():
                files.delete(part)
            if recipe != stored:
                model.save(model_copy_folder(folder, model.id))
                recipe.save(files.join(folder, RECIPE_FILE))
            work = ImageWork(
                verb="Captioning",
                folder=folder,
                model_class="ray_caption.inference.columns:CaptionColumns",
                model_arguments=(backbone, model, recipe.decoding),
                preprocessing=backbone.spec.preprocessing,
                settings=chosen,
                precision=chosen.precision,
                calibrated=model.calibration is not None,
            )
            target = Target(table, chosen.retry_failed, recipe.stale_before, {"model_id": model.id})
            run = run_job(
                plan,
                listing,
                [target],
                work.execute,
                chosen,
                run_id=run_id,
                confirm_lock=confirm_lock,
                prune=chosen.prune,
            )
    _warn_of_strangers(table)
    return run


def _stored_recipe(folder: str) -> Recipe:
    if (recipe := Recipe.find(files.join(folder, RECIPE_FILE))) is None:
        raise InputError(f"{folder} holds rows but no {RECIPE_FILE}, so what made them is unknown. Use another folder.")
    return recipe


def _choose_recipe(
    folder: str, chosen: CaptionSettings, stored: Recipe | None, run_id: str
) -> tuple[Recipe, StoredModel]:
    """What is not asked for stays as the output has it."""
    asked = {key: value for key, value in chosen.given().items() if key in DecodingSettings.model_fields}
    decoding = DecodingSettings(**(stored.decoding.model_dump() if stored else {}) | asked)
    if decoding.alternatives >= decoding.beam_size:
        raise InputError(
            f"{decoding.alternatives} alternatives need a beam size of {decoding.alternatives + 1} or more."
        )
    name = stored.model if stored else None
    if chosen.model:
        name = chosen.model if chosen.model in bundled_models() else files.resolve(chosen.model)
    if stored and not chosen.model and not chosen.upgrade:
        model = load_model(model_copy_folder(folder, stored.model_id))
    else:
        model = load_model(name or STARTER_MODEL)
    recipe = Recipe(model_id=model.id, model=name, decoding=decoding)
    if stored is None:
        return recipe, model
    before, now = ({"model": made.model_id, **made.decoding.model_dump()} for made in (stored, recipe))
    if not (changed := differences(before, now)):
        return stored, model
    if not chosen.upgrade:
        raise InputError(
            f"{folder} holds captions made with {changed}. "
            "Use another folder, pass --upgrade to replace them row by row, or --overwrite to delete them."
        )
    return recipe.model_copy(update={"stale_before": run_id}), model


def _fit_columns(table: PartTable, extras: pa.Schema) -> pa.Schema:
    for column in extras:
        if column.name not in table.schema.names or table.schema.field(column.name).type != column.type:
            raise InputError(
                f"{table.folder} was begun without the list's column {column.name} ({column.type}). "
                "Use another folder, or pass --overwrite."
            )
    return table.schema


def _warn_of_strangers(table: PartTable) -> None:
    ours = set(map(files.name, table.parts()))
    if others := [name for name in files.list_names(table.folder) if name not in ours and name[0] not in "._"]:
        log.warning(
            "%s also holds %s, which Parquet readers will trip over; `export` does not", table.folder, others[0]
        )
