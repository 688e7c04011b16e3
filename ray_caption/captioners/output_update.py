"""When a run of `caption` changes its output's recipe. Nothing is destroyed before its replacement exists."""

from dataclasses import replace

from ray_caption.artifacts.batch_run import next_run_id
from ray_caption.artifacts.caption_output import (
    caption_table_with,
    check_extra_fields,
    model_column_names,
    stored_extras,
)
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.batch.plan import Plan, Target
from ray_caption.batch.predictor import ImageWork
from ray_caption.captioners.recipe import choose_recipe, save_recipe, stored_recipe
from ray_caption.config.settings import CaptionSettings
from ray_caption.sources.listing import Listing
from ray_caption.storage import files


class OutputUpdate:
    """One run's view of an output. It refuses a run that would mix two recipes.

    Making one changes nothing. Only the holder of the output's lock may `claim` and `begin`.
    A dry run may have no folder.
    """

    def __init__(self, folder: str | None, settings: CaptionSettings, listing: Listing) -> None:
        self._folder, self._settings = folder or "", settings
        extras = list(listing.extras)
        table = caption_table_with(self._folder, extras)
        self.run_id, self._old_parts = next_run_id([table] if folder else []), table.parts() if folder else []
        self.keeps_rows = bool(self._old_parts) and not settings.overwrite
        self._stored = None
        if self.keeps_rows:
            self._stored, extras = stored_recipe(self._folder), stored_extras(self._folder)
            check_extra_fields(self._folder, extras, listing.extras)
        elif folder and not settings.overwrite:
            self._stored = Recipe.find(files.join(folder, RECIPE_FILE))
        recipe, self._models = choose_recipe(self._folder, settings, self._stored, self.run_id, self.keeps_rows)
        self.changes_recipe = bool(self._old_parts) and recipe != self._stored
        self.recipe = recipe.model_copy(update={"input_root": self._input_root(listing)})
        self.table = caption_table_with(self._folder, extras, recipe.embeddings)

    @property
    def may_start_early(self) -> bool:
        """Old rows give way only to an input that could be listed whole. Given topics are checked against all of it."""
        overwrites = bool(self._old_parts) and not self.keeps_rows
        return not (overwrites or self.changes_recipe or self.recipe.topics)

    def claim(self) -> None:
        """A new output gets its recipe at once, so that a rerun knows its model even after a kill while listing."""
        if not self._old_parts:
            self._save()

    def begin(self) -> None:
        """Call this when nothing can refuse the run any more."""
        if self.keeps_rows and self.recipe != self._stored:
            self._save()

    def load_work(self, listing: Listing, plan: Plan) -> tuple[ImageWork, ImageWork | None]:
        """Load the model and the fallback, and check that the input suits them."""
        recipe, settings = self.recipe, self._settings
        first, second = self._models
        captioner = first.captioner(recipe.decoding, settings.precision, recipe.topics, recipe.embeddings)
        fallback = second.captioner(recipe.decoding, "auto", None) if second else None
        for each in filter(None, (captioner, fallback)):
            each.check_input(listing.extras.names, plan.uris())
        names = model_column_names(self.table.schema)
        work = ImageWork("Captioning", self._folder, captioner, settings, names, urls=settings.urls)
        if fallback is None:
            return work, None
        return work, replace(work, verb="Redoing", model=fallback, settings=settings.for_fallback())

    def target(self) -> Target:
        is_fresh = not self._folder or (self._old_parts and not self.keeps_rows)
        stamp = {"model_id": self.recipe.model_id}
        replaces_all = self._delete_old_rows if is_fresh else None
        return Target(self.table, self._settings.retry_failed, self.recipe.stale_before, stamp, replaces_all)

    def _input_root(self, listing: Listing) -> str | None:
        folders = [source.path for source in listing.sources if source.kind == "folder"]
        if self._stored and self.keeps_rows and not self._settings.moved_from:
            earlier = self._stored.input_root
            return files.common_folder([earlier, *folders]) if earlier else None
        return files.common_folder(folders) if folders else None

    def _delete_old_rows(self) -> None:
        for part in self._old_parts:
            files.delete(part)
        self._save()

    def _save(self) -> None:
        save_recipe(self._folder, self.recipe, self._models)
