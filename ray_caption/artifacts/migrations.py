"""Every change to a stored JSON document, oldest first. No other module knows of a past format.

Each kind of document has a list of steps. The first turns version 1 into version 2, and so on, so a new step is a new
version. Add steps at the end of this file, and never remove or reorder one:

- for a new field, or a field that changes, write a function under `@_migrates(DOCUMENT)`;
- for a new setting, call `_setting_added` with the value that gives the behaviour from before it;
- a deleted setting needs no step, as stored settings that the code lacks are skipped on load.

A step changes the parsed JSON in place. It must not use the live classes, whose defaults may change.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ray_caption.storage.documents import Content, Migration

MODEL: list[Migration] = []  # model.json
RUN: list[Migration] = []  # run.json, and its copy in a checkpoint
SEARCH: list[Migration] = []  # search.json
RECIPE: list[Migration] = []  # _captions.json
VOCABULARY: list[Migration] = []  # vocabulary.json
FEATURES: list[Migration] = []  # _features.json
TOPICS: list[Migration] = []  # _topics.json
EXPORT: list[Migration] = []  # .ray-caption.json, and the like beside other exports
BATCH_RUN: list[Migration] = []  # _runs/RUN.json

_SETTINGS_LIE_IN = {
    "model": [(MODEL, "settings"), (RUN, "model")],
    "train": [(MODEL, "training"), (RUN, "train")],
    "decoding": [(RECIPE, "decoding")],
}
_FIRST_TOPIC_SETTINGS = {
    "source": "fcn",
    "kind": "nouns",
    "words": 400,
    "keep": 20,
    "neighbours": 30,
    "folds": 5,
    "epochs": 2,
    "learning_rate": 4e-3,
    "seed": 0,
}
_ADDED_TOPIC_SETTINGS: dict[str, Any] = {}


def topic_settings_to_hash(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a topic set's id covers them, which is the same whatever settings come and go.

    Version 1's always count, a deleted one with its default. A later one counts once it changes the behaviour.
    """
    unchanged = {**defaults, **_ADDED_TOPIC_SETTINGS}
    counted = {key: value for key, value in values.items() if key in _FIRST_TOPIC_SETTINGS or value != unchanged[key]}
    return _FIRST_TOPIC_SETTINGS | counted


def _migrates(*documents: list[Migration]) -> Callable[[Migration], Migration]:
    def register(step: Migration) -> Migration:
        for steps in documents:
            steps.append(step)
        return step

    return register


def _setting_added(key: str, was: Any) -> None:
    """Whatever was stored without this setting was made as if it had the value `was`.

    The key's section is `model`, `train`, `topics` or `decoding`.
    """
    section, _, name = key.partition(".")
    if section == "topics":
        _ADDED_TOPIC_SETTINGS[name] = was
        return

    def fill(field: str, name: str) -> Migration:
        return lambda content: content[field].setdefault(name, was)

    for steps, field in _SETTINGS_LIE_IN[section]:
        steps.append(fill(field, name))
    if section != "decoding":
        SEARCH.append(fill("fixed", key))


# Version 1 is release 4f5699d. Release 1eeed85 added optional fields to it, so a version 1 document may have them.

_setting_added("model.gate_penalty", was=0)
_setting_added("train.balance", was=0)


@_migrates(RECIPE)
def _limit_caption_lengths(recipe: Content) -> None:
    """They had no upper limit."""
    for name in ("min_words", "max_words"):
        recipe["decoding"][name] = min(recipe["decoding"][name], 1000)


@_migrates(RUN)
def _limit_epochs(run: Content) -> None:
    """They had no upper limit, and a huge number left the stopping to `patience`."""
    for name in ("epochs", "fine_tune_epochs", "self_critical_epochs"):
        run["train"][name] = min(run["train"][name], 100_000)


@_migrates(MODEL)
def _name_the_bundled_start(model: Content) -> None:
    """4f5699d did not record a start's id, without which a run cannot outlive the bundled model that it began from."""
    name = model["training"].get("start_from")
    bundled_then = {"siglip": "8839c67acb822f06", "resnet50": "3df7e147b61193bb"}
    if "started_from" not in model and name in bundled_then:
        model["started_from"] = {"name": name, "id": bundled_then[name], "datasets": []}


@_migrates(RUN)
def _note_a_runs_chosen_settings(run: Content) -> None:
    """They are unknown, so a setting that is left out stays as stored. Those that a phase had rewritten must not."""
    held_back = run["phase"] == "frozen" and not run["train"]["visual_attention_first"]
    run["chosen"] = ["model.input_attention", "model.output_attention", "model.gate"] if held_back else []


@_migrates(SEARCH)
def _note_a_searchs_chosen_settings(search: Content) -> None:
    search["chosen"] = []


@_migrates(RUN)
def _keep_a_finished_runs_model(run: Content) -> None:
    """The last phase owned `model/`, even if it was worse. Outputs go on with it, so only new epochs replace it."""
    run["compared"] = True


@_migrates(EXPORT)
def _note_that_a_sets_files_are_unlisted(record: Content) -> None:
    """A training set's record had only its teachers. The next export finds its files by their content."""
    record["photos"] = None


@_migrates(BATCH_RUN)
def _count_updated_and_unchecked_rows(run: Content) -> None:
    run.update(updated=0, unchecked=0)


@_migrates(RECIPE)
def _note_the_earlier_spelling_of_urls(recipe: Content) -> None:
    """The rows cannot be migrated on load, as only their list tells each one's new `uri`."""
    recipe["has_earlier_uris"] = True


@_migrates(MODEL)
def _copy_no_names(model: Content) -> None:
    model.setdefault("copying", None)


@_migrates(RECIPE)
def _have_no_own_names(recipe: Content) -> None:
    recipe.setdefault("own_names", None)


_setting_added("decoding.name_bonus", was=1.0)  # Any value would do, as no model copied names.
_setting_added("train.self_critical_temperature", was=1.0)
_setting_added("train.drop_framing", was=False)


@_migrates(RECIPE)
def _keep_embeddings_as_grid_means(recipe: Content) -> None:
    """They were that for a SigLIP model too. The output's new rows get the same kind."""
    recipe.setdefault("embedding_kind", "grid_mean")


_setting_added("train.replay", was=0)
