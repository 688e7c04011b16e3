"""The `explain` command."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from ray_caption.batch.loading import load_pixels
from ray_caption.batch.reading import read_image
from ray_caption.data.containers import index_container
from ray_caption.data.sources import Listing, find_source
from ray_caption.data.topic_files import read_topics
from ray_caption.data.uris import image_name
from ray_caption.errors import InputError
from ray_caption.inference.columns import CaptionColumns
from ray_caption.inference.engine import Engine
from ray_caption.models.folder import STARTER_MODEL, load_model
from ray_caption.progress import log
from ray_caption.report.explanation import Explained, explanation_page
from ray_caption.report.pages import thumbnail
from ray_caption.settings import DecodingSettings, parse
from ray_caption.stages.recipe import check_decoding, check_models, frozen_backbones
from ray_caption.storage import files

_MOST_PHOTOS = 100
_PHOTO_PIXELS = 480


def explain(
    images: files.PathLike | Sequence[files.PathLike],
    output: files.PathLike,
    *,
    model: files.PathLike | None = None,
    topics: files.PathLike | None = None,
    **decoding: Any,
) -> int:
    """Write one HTML page that shows what a model attended to for each word. Returns the number of photos on it."""
    search, page, name = parse(DecodingSettings, decoding), files.resolve(output), os.fspath(model or STARTER_MODEL)
    if files.suffix(page) not in (".html", ".htm") or files.is_folder(page):
        raise InputError(f"{output} is not the name of a page. End it in .html.")
    sources = list(map(find_source, [images] if isinstance(images, str | os.PathLike) else images))
    listing = Listing(
        sources,
        lambda found: (index_container(each.path, 0) for each in found),
        limit=_MOST_PHOTOS + 1,
        check_changes=False,
    )
    uris = list(dict.fromkeys(uri for batch in listing for uri in batch["uri"].to_pylist()))
    if not uris:
        raise InputError("No images were found. Name some photos, or a folder of them.")
    if len(uris) > _MOST_PHOTOS:
        log.warning("a page holds %d photos, so the rest are left out", _MOST_PHOTOS)
    stored, given = load_model(name), read_topics(files.resolve(topics)) if topics else None
    check_decoding(search)
    check_models([stored], [name], os.fspath(topics) if topics else None)
    engine = Engine("cuda" if torch.cuda.is_available() else "cpu", "float32", torch.get_num_threads())
    columns = CaptionColumns(engine, frozen_backbones([stored]), [stored], search, given)

    photos = []
    for uri in uris[:_MOST_PHOTOS]:
        pixels, errors = load_pixels([uri], stored.description.backbone.preprocessing)
        for error in errors:
            log.warning("left out %s", error)
        if not errors:
            photos.append(
                Explained(image_name(uri), thumbnail(read_image(uri), _PHOTO_PIXELS), columns.trace(pixels, uri))
            )
    if not photos:
        raise InputError("None of the images could be read.")
    files.write_bytes(page, explanation_page(name, photos))
    return len(photos)
