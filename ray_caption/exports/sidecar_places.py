"""Where an image's sidecar goes. A short name, `1.txt` for `1.jpg`, is used only if no other image claims it."""

import array
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from ray_caption.errors import InputError
from ray_caption.sources.uris import parse_uri
from ray_caption.storage import files
from ray_caption.storage.documents import Document, fingerprint
from ray_caption.storage.tables import PartTable


class _Roots(Document):
    """For each folder that an output's sidecars have gone to, the folder of photos that it mirrors."""

    by_dest: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults


class Place(NamedTuple):
    """The paths that an image's sidecar may have, without the sidecar's own suffix."""

    long: str
    """With the image's suffix."""
    short: str | None
    """Without it. None if another image claims that name too."""
    has_case_twin: bool
    """Another image has the long name too, but for its case."""

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.long)[0]


class SidecarLayout:
    """Sidecars lie beside their images, or in the same tree of folders under `dest`."""

    def __init__(self, table: PartTable, input_root: str | None, dest: str | None) -> None:
        root, self._contested = _survey((uri for part in table.read(["uri"]) for uri in part["uri"].to_pylist()), dest)
        if dest and root is not None:
            wanted = root if input_root is None else files.common_folder([root, input_root])
            root = _pinned_root(table.folder, dest, wanted)
        self.dest, self._root = dest, "/" + "/".join(_steps(root or ""))

    def place(self, uri: str) -> Place:
        path = image = _as_path(uri)
        if self.dest:
            path = files.join(self.dest, *_steps(posixpath.relpath("/" + "/".join(_steps(image)), self._root)))
        short = None if _short_name_key(image) in self._contested else posixpath.splitext(path)[0]
        return Place(path, short, hash(image.casefold()) in self._contested)


def _pinned_root(output: str, dest: str, wanted: str) -> str:
    """The first export to a folder fixes its root, so that a later one cannot shift the tree."""
    path = files.join(output, "_sidecars.json")
    roots = _Roots.find(path) or _Roots()
    if dest not in roots.by_dest or not files.list_names(dest):
        with suppress(PermissionError):  # Someone who may only read an output can still export it.
            _Roots(by_dest=roots.by_dest | {dest: wanted}).save(path)
        return wanted
    return roots.by_dest[dest]


def move_sidecar_roots(output: str, old: str, new: str) -> None:
    """After the photos have moved, their sidecars stay where they are."""
    path = files.join(output, "_sidecars.json")
    roots = _Roots.find(path)
    if roots:
        moved = {
            dest: new + root.removeprefix(old) for dest, root in roots.by_dest.items() if files.is_under(root, old)
        }
        _Roots(by_dest=roots.by_dest | moved).save(path)


def _steps(path: str) -> list[str]:
    # A tar member or an S3 key may have ".." in its name, which must not lead out of the destination.
    steps = "/".join(files.split_scheme(path)).split("/")
    return ["__" if step == ".." else step for step in steps if step not in ("", ".")]


def _as_path(uri: str) -> str:
    """A container counts as a folder of its members, and a host as a folder of its URLs."""
    address = parse_uri(uri)
    if address.kind == "url":
        plain, _, query = uri.partition("?")
        return "/".join(["", *_steps(unquote(plain).replace("\0", ""))]) + (f"-{fingerprint(query)}" if query else "")
    return files.join(address.path, *_steps(address.member)) if address.member else address.path


def _short_name_key(image: str) -> int:
    return hash(posixpath.splitext(image)[0].casefold())  # Some file systems ignore case.


def _survey(uris: Iterable[str], dest: str | None) -> tuple[str | None, set[int]]:
    """The folder that holds all the images, and the keys of the short names that two of them would claim."""
    keys = array.array("q")
    root: str | None = None
    has_files = has_others = False
    for uri in uris:
        address, image = parse_uri(uri), _as_path(uri)
        has_files, has_others = has_files or address.kind == "file", has_others or address.kind != "file"
        if dest is None and address.kind == "file" and files.is_remote(image):
            files.resolve_writable(image)
        file = image if address.kind == "url" else address.path
        if root is None or not files.is_under(file, root):
            root = files.common_folder([files.parent(file), *([] if root is None else [root])])
        # The long name counts too: 1.jpg.txt is also the short name of 1.jpg.png.
        keys.extend(
            [_short_name_key(image), hash(image.casefold())] if files.suffix(image) else [hash(image.casefold())]
        )
    if dest is None and has_others and not has_files:
        raise InputError("No sidecar can go beside a URL, or an image inside a container. Name a folder in `dest`.")
    ordered = np.sort(np.frombuffer(keys, np.int64))
    return root, set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
