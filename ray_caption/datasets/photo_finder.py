"""Finding the photo that an annotation names."""

import functools
import re
from collections import Counter, defaultdict

from ray_caption.datasets.annotations.dataset import Dataset
from ray_caption.errors import InputError
from ray_caption.sources.folders import files_under, may_be_image, without_raw_twins
from ray_caption.sources.spelling import Respeller, loose_name, loose_names
from ray_caption.sources.uris import MEMBER_SCHEMES, file_uri
from ray_caption.storage import files

_LABEL_STUDIO_UPLOAD = re.compile(r"/data/upload/\d+/[0-9a-f]{8}-(.+)")


class PhotoFinder:
    """Looks under one folder, which it lists once for all its datasets."""

    def __init__(self, folder: str) -> None:
        self.folder, self._resolve = folder, files.resolver()
        self._respell = Respeller()
        self._names_in = functools.cache(lambda parent: set(files.list_names(parent)))

    def uris(self, dataset: Dataset, home: str) -> list[str | None]:
        """One for each image. A path is first taken as written, from `home`, and only then searched for by its name."""
        wanted = [image.file.strip().replace("\\", "/").removeprefix("./") for image in dataset.images]
        claims = Counter(loose_name(file) for file in set(wanted))
        return [self._as_written(file, home) or self._by_name(file, claims[loose_name(file)]) for file in wanted]

    def _as_written(self, file: str, home: str) -> str | None:
        if file.startswith(MEMBER_SCHEMES):
            return file
        if files.split_scheme(file)[0] and not files.is_remote(file):  # A URL in annotations is never fetched.
            return None
        path = files.normalise(file if files.is_remote(file) else files.join(home, file))
        exists = may_be_image(path) and files.name(path) in self._names_in(files.parent(path))
        found = path if exists else None if files.is_remote(path) else self._respell(path)
        return file_uri(self._resolve(found)) if found and may_be_image(found) and not self._is_folder(found) else None

    def _is_folder(self, path: str) -> bool:
        return not files.suffix(path) and files.is_folder(path)

    def _by_name(self, file: str, claims: int) -> str | None:
        uploaded = _LABEL_STUDIO_UPLOAD.fullmatch(file)
        namesakes = self._photos.get(loose_name(file)) or self._photos.get(
            loose_name(uploaded[1] if uploaded else ""), []
        )
        candidates = [path for path in namesakes if path.endswith("/" + file.lstrip("/"))]
        # The photo may have moved to another folder, unless a namesake there could be another entry's.
        candidates = without_raw_twins(candidates or (namesakes if claims == 1 else []))
        if len(candidates) > 1:
            raise InputError(
                f"{file} could be {candidates[0]} or {candidates[1]}. Name the right folder with `images`."
            )
        return file_uri(self._resolve(candidates[0])) if candidates else None

    @functools.cached_property
    def _photos(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in filter(may_be_image, files_under(self.folder)):
            for key in loose_names(path):
                paths[key].append(path)
        return paths
