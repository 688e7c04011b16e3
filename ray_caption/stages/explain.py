"""The `explain` command."""

import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ray_caption.captioners.loaded_model import LoadedModel
from ray_caption.captioners.predictors import CaptionPredictor
from ray_caption.captioners.prompted import is_prompted
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import DecodingSettings
from ray_caption.errors import InputError
from ray_caption.exports.earlier_exports import check_replaceable
from ray_caption.images.loading import load_pixels
from ray_caption.pages.explanation import Explained, explanation_page
from ray_caption.pages.rendering import thumbnail
from ray_caption.progress import log
from ray_caption.sources.containers.index import index_container
from ray_caption.sources.finding import find_sources
from ray_caption.sources.listing import Listing
from ray_caption.sources.reading import read_image
from ray_caption.sources.uris import image_name, is_url
from ray_caption.storage import files

_MAX_PHOTOS = 100
_PHOTO_PIXELS = 480


@lists_settings(DecodingSettings)
def explain(
    images: files.PathLike | Sequence[files.PathLike],
    output: files.PathLike,
    *,
    model: files.PathLike | None = None,
    topics: files.PathLike | None = None,
    overwrite: bool = False,
    **decoding: Any,
) -> int:
    """Write one HTML page that shows what a model attended to for each word. It runs in this process.

    Args:
        images: Photos, or any input of `caption`. A page holds 100.
        output: The page to write. Its name ends in `.html`.
        model: A model folder or a bundled name. The default is the starter.
        topics: A table of each image's topics, in place of the model's extractor.
        overwrite: Replace a file that is not an earlier page.

    Returns:
        The number of photos on the page.

    Raises:
        InputError: No image can be read, or the model or a setting is wrong.
    """
    parse(DecodingSettings, decoding)
    page = files.resolve(output)
    if files.suffix(page) not in (".html", ".htm") or files.is_folder(page):
        raise InputError(f"{output} is not the name of a page. End it in .html.")
    if not overwrite:
        check_replaceable(page)
    names = [images] if isinstance(images, str | os.PathLike) else images
    sources = [source for name in names for source in find_sources(name)]
    listing = Listing(
        sources,
        lambda found: (index_container(each.path, max_bytes=0) for each in found),
        limit=_MAX_PHOTOS + 1,
        check_changes=False,
    )
    uris = list(dict.fromkeys(uri for batch in listing for uri in batch["uri"].to_pylist()))
    if any(map(is_url, uris)):
        raise InputError("explain fetches no URLs. Download those photos first.")
    if not uris:
        raise InputError("No images were found. Name some photos, or a folder of them.")
    if len(uris) > _MAX_PHOTOS:
        log.warning("a page holds %d photos, so the rest are left out", _MAX_PHOTOS)
    if model and is_prompted(os.fspath(model)):
        raise InputError(f"explain shows the attention of a model that `train` made, and {model} is not one.")
    loaded = LoadedModel(model, topics, **decoding)
    readable = {}
    for uri in uris[:_MAX_PHOTOS]:
        pixels, errors = load_pixels([uri], loaded.spec.inputs)
        for error in errors:
            log.warning("left out %s", error)
        if not errors:
            readable[uri] = pixels[0]
    if not readable:
        raise InputError("None of the images could be read.")
    traces = cast(CaptionPredictor, loaded.predictor).traces(np.stack(list(readable.values())), list(readable))
    photos = [
        Explained(image_name(uri), thumbnail(read_image(uri), _PHOTO_PIXELS), trace)
        for uri, trace in zip(readable, traces, strict=True)
    ]
    files.write_bytes(page, explanation_page(loaded.names[0], photos))
    return len(photos)
