"""The `search` command."""

import os

from ray_caption.artifacts.model_folder import describe_model
from ray_caption.config.settings import UrlSettings
from ray_caption.errors import InputError
from ray_caption.exports.earlier_exports import checked_target, write_export
from ray_caption.progress import counted, log
from ray_caption.retrieval.index import Index, open_index
from ray_caption.retrieval.queries import photo_vector, text_vector
from ray_caption.retrieval.ranking import Match, by_vector, by_words
from ray_caption.sources.reading import uri_of
from ray_caption.sources.urls import without_secrets
from ray_caption.storage import files


def search(
    output: files.PathLike,
    text: str | None = None,
    *,
    like: files.PathLike | None = None,
    top: int = 10,
    page: files.PathLike | None = None,
    overwrite: bool = False,
    allow_private_urls: bool = False,
) -> list[Match]:
    """Find the photos of an output that fit a text, or that look like a photo.

    The first call builds an index in this machine's cache, and later ones bring it up to date. Threads may share it.

    Args:
        output: A folder that `caption` wrote. Without a SigLIP model's embeddings, only its words are searched.
        text: What to look for.
        like: In place of a text, a photo's path or `uri`. It need not be in the output, which needs embeddings.
        top: How many photos to return at most.
        page: An HTML file to show them in.
        overwrite: Replace a file that is not an earlier page.
        allow_private_urls: Fetch `like` and the page's photos from private addresses too.

    Returns:
        A dict for each photo, best first, with `uri`, `caption` and `score`. Scores compare only within one search.

    Raises:
        InputError: There is no such output, the query is missing or unreadable, or `like` finds no embeddings.
        TemporaryError: The index was damaged. The next call builds it anew.
    """
    text = " ".join("".join(each if each.isprintable() else " " for each in text or "").split())
    if bool(text) == (like is not None):
        raise InputError("Search for either a text, or a photo in `like`.")
    if top < 1:
        raise InputError(f"`top` must be 1 or more, and is {top}.")
    target = None if page is None else checked_target(page, output, overwrite)
    urls = UrlSettings(allow_private_urls=allow_private_urls)
    with open_index(output) as index:
        matches = _like(index, os.fspath(like), top, urls) if like is not None else _about(index, text, top)
    if target:
        from ray_caption.pages.matches import matches_page

        html = matches_page(text or f"Like {without_secrets(os.fspath(like or ''))}", matches, urls)
        write_export(target, lambda file: file.write(html), None, [], overwrite)
    return matches


def _about(index: Index, text: str, top: int) -> list[Match]:
    if index.vectors is None or index.recipe.embedding != "joint":
        if index.rows:
            log.info("Only captions and keywords were searched. To search by meaning, %s.", _way_to_vectors(index))
        return by_words(index, text, top)
    _warn_of_rows_without_vectors(index, "can be found only by their words")
    return by_vector(index, text_vector(index.model_folder, text), top, text)


def _like(index: Index, photo: str, top: int, urls: UrlSettings) -> list[Match]:
    if index.vectors is None:
        raise InputError(
            f"`like` compares embeddings, and this output has none. To get them, {_way_to_vectors(index)}."
        )
    _warn_of_rows_without_vectors(index, "were left out")
    return by_vector(
        index, photo_vector(index.model_folder, index.recipe.embedding_kind, uri_of(photo, urls), urls), top
    )


def _warn_of_rows_without_vectors(index: Index, outcome: str) -> None:
    if lacking := index.rows - len(index.vectors or ()):
        log.warning("%s without a current embedding, as in an unfinished upgrade, %s", counted(lacking, "row"), outcome)


def _way_to_vectors(index: Index) -> str:
    recipe = index.recipe
    if recipe.prompted or not describe_model(index.model_folder).backbone.has_text_encoder:
        return "caption the photos with --model siglip-fast --set embeddings=true --upgrade"
    if recipe.embedding == "grid_mean":
        return "caption the photos into a new folder with --set embeddings=true, as these embeddings fit no text"
    return "caption the photos with --set embeddings=true --upgrade"
