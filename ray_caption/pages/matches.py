"""The page of a search's results."""

from collections.abc import Sequence

from ray_caption.config.settings import UrlSettings
from ray_caption.pages.rendering import pictures_of, render
from ray_caption.retrieval.ranking import Match
from ray_caption.sources.uris import image_name


def matches_page(query: str, matches: Sequence[Match], urls: UrlSettings) -> bytes:
    pictures = pictures_of({match["uri"]: match["uri"] for match in matches}, urls)
    return render("matches.html", query=query, matches=matches, pictures=pictures, name_of=image_name)
