"""What one run of `caption` does to its output. Nothing is destroyed before its replacement exists."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ray_caption.artifacts.batch_run import next_run_id
from ray_caption.artifacts.caption_output import (
    caption_table,
    caption_table_with,
    check_list_columns,
    model_column_names,
    with_corrections,
    with_model_columns,
    with_origin,
)
from ray_caption.artifacts.corrections import CaptionTable
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.batch.first_captions import told_columns
from ray_caption.batch.plan import Plan, Target
from ray_caption.batch.predictor import ImageWork
from ray_caption.captioners.recipe import Models, choose_recipe, save_recipe, stored_recipe
from ray_caption.captioners.trained import names_of
from ray_caption.config.settings import CaptionSettings
from ray_caption.sources.listing import Listing
from ray_caption.storage import files


class OldRows(Enum):
    """What becomes of the rows that an output had before the run."""

    NONE = auto()
    KEPT = auto()
    """Though an upgrade replaces them, one by one."""
    OVERWRITTEN = auto()


class CaptionWork(NamedTuple):
    """A run's models, ready for an executor, and the table that their rows go to."""

    first: ImageWork
    fallback: ImageWork | None
    target: Target
    table: CaptionTable
    """The target's."""


@dataclass(frozen=True)
class OutputUpdate:
    """The decisions of one run about its output. Only the holder of the output's lock may `save_recipe`."""

    settings: CaptionSettings
    run_id: str
    table: CaptionTable
    """Without the columns that this run's models may add. Its folder is empty for a dry run that has none."""
    old_rows: OldRows
    old_parts: list[str]
    old_recipe: Recipe | None
    recipe: Recipe
    models: Models
    changes_recipe: bool
    """Whether the old rows were made by another recipe."""

    @property
    def needs_whole_listing(self) -> bool:
        """Old rows give way only to an input that could be listed whole. Given topics are checked against all of it."""
        return self.old_rows is OldRows.OVERWRITTEN or self.changes_recipe or bool(self.recipe.topics)

    @property
    def keeps_earlier_uris(self) -> bool:
        """Whether the rows that stay may have URLs as an earlier release spelled them."""
        return self.old_rows is OldRows.KEPT and self.old_recipe is not None and self.old_recipe.has_earlier_uris

    def save_recipe(self) -> None:
        save_recipe(self.table.folder, self.recipe, self.models)

    def load_work(self, plan: Plan) -> CaptionWork:
        """Load the model and the fallback, and check that the input suits them."""
        recipe, settings, table = self.recipe, self.settings, self.table
        chosen, chosen_fallback = self.models
        first = chosen.captioner(recipe.decoding, settings.precision, recipe.topics, recipe.embedding, recipe.own_names)
        fallback = None
        if chosen_fallback:  # Its keywords replace the first model's, so it needs the user's names too.
            own_names = recipe.own_names if any(map(names_of, chosen_fallback.trained)) else None
            fallback = chosen_fallback.captioner(recipe.decoding, "auto", None, own_names=own_names)
        first.check_input(plan.listing.extras.names, plan.uris())
        table = with_model_columns(table, first.columns)
        if fallback:
            fallback.check_input([*plan.listing.extras.names, *told_columns(recipe, table.schema)], plan.uris())
            table = with_model_columns(table, fallback.columns)
        table = with_corrections(table) if table.folder else table
        if table.corrections or self.old_rows is not OldRows.KEPT:  # A constant is not worth rewriting every part for.
            table = with_origin(table)
        names = model_column_names(table.schema)
        work = ImageWork("Captioning", table.folder, first, settings, names, urls=settings.urls)
        redo = replace(work, verb="Redoing", model=fallback, settings=settings.for_fallback()) if fallback else None
        ignores_table = self.old_rows is OldRows.OVERWRITTEN or not table.folder
        target = Target(
            table,
            settings.retry_failed,
            recipe.stale_before,
            stamp={"model_id": recipe.model_id},
            model_columns=list(names.values()),
            delete_old_rows=self._delete_old_rows if ignores_table else None,
        )
        return CaptionWork(work, redo, target, table)

    def _delete_old_rows(self) -> None:
        for part in self.old_parts:
            files.delete(part)
        self.save_recipe()


def decide_update(folder: str | None, settings: CaptionSettings, listing: Listing) -> OutputUpdate:
    """It writes nothing, and refuses a run that would mix two recipes. A dry run may have no folder."""
    table = caption_table_with(folder or "", list(listing.extras))
    run_id, old_parts = next_run_id([table] if folder else []), table.parts() if folder else []
    old_rows = OldRows.NONE if not old_parts else OldRows.OVERWRITTEN if settings.overwrite else OldRows.KEPT
    has_rows, old_recipe = old_rows is OldRows.KEPT, None
    if has_rows:
        old_recipe = stored_recipe(table.folder)
    elif folder and not settings.overwrite:
        old_recipe = Recipe.find(files.join(folder, RECIPE_FILE))
    recipe, models = choose_recipe(table.folder, settings, old_recipe, run_id, has_rows)
    if has_rows:
        table = caption_table(table.folder, recipe.embeddings)
        check_list_columns(table, listing.extras)
    changes_recipe = bool(old_parts) and recipe != old_recipe
    input_root = _input_root(listing, old_recipe if has_rows and not settings.moved_from else None)
    recipe = recipe.model_copy(update={"input_root": input_root})
    return OutputUpdate(settings, run_id, table, old_rows, old_parts, old_recipe, recipe, models, changes_recipe)


def _input_root(listing: Listing, earlier: Recipe | None) -> str | None:
    folders = [source.path for source in listing.sources if source.kind == "folder"]
    if earlier:
        return files.common_folder([earlier.input_root, *folders]) if earlier.input_root else None
    return files.common_folder(folders) if folders else None
