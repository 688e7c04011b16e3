"""From a user's sources to a stream of images to read. Whatever is named or found is listed or counted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.config.settings import SPLIT_NAMES, UrlSettings
from ray_caption.errors import InputError
from ray_caption.sources import lists
from ray_caption.sources.containers.index import Index, content_version
from ray_caption.sources.downloads import Downloader
from ray_caption.sources.extra_columns import ExtraColumns
from ray_caption.sources.finding import Source, glob_pattern
from ray_caption.sources.folders import Skipped, junk_folder, may_be_image
from ray_caption.sources.reading import PLANNED, listed_names
from ray_caption.sources.sampling import Sample
from ray_caption.sources.spelling import Respeller
from ray_caption.sources.uris import MEMBER_SCHEMES, file_uri, is_member, is_url, parse_uri
from ray_caption.sources.versions import KnownVersions
from ray_caption.storage import files, local
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.tables import STAMP, conform

Indexer = Callable[[Sequence[FileInfo]], Iterable[Index]]
_Found = tuple[str, int | None, str | None, int | None]
"""An entry's `uri`, size, version and stamp."""

_BATCH_ROWS = 16_384


@dataclass
class Listing:
    """The images of some sources. Iterating yields tables of `schema`, and fills in the counts."""

    sources: Sequence[Source]
    index_containers: Indexer
    output: str | None = None
    """A folder to pass over, as the output may lie inside the input."""
    is_exported: Callable[[str, str], bool] = lambda path, root: False
    """Whether a file is from a training set of ours. It is shown every file of a folder, in the order of the walk."""
    exclude: Sequence[str] = ()
    """Globs for a name, or for the end of a path. All that lies under a matching folder is excluded too."""
    split: str | None = None
    limit: int | None = None
    sample: Sample | None = None
    check_changes: bool | None = None
    """Whether a list's entries get their versions. By default all do but URLs."""
    versions_members: bool = True
    """Whether that holds for the members of containers too, which takes each container's index."""
    respell: bool = True
    """Whether a list's entry that does not exist is looked for under other spellings."""
    urls: UrlSettings = field(default_factory=UrlSettings)

    skipped: Skipped = field(default_factory=Skipped, init=False)
    needs_workers: bool = field(default=False, init=False)
    """Set with the last batch before any containers, whose indexes the cluster builds."""
    whole_containers: list[str] = field(default_factory=list, init=False)
    unreadable: list[tuple[str, Exception]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._extra_columns = ExtraColumns([source for source in self.sources if source.kind == "list"])
        self.extras = self._extra_columns.schema
        self.schema = pa.schema([*PLANNED, (STAMP, pa.int64()), *self.extras])
        if self.split and ("split" not in self.extras.names or any(s.kind != "list" for s in self.sources)):
            raise InputError("The setting split needs lists with a split column as input, such as a corpus.parquet.")
        globs = [glob.removeprefix("./").strip("/") for glob in self.exclude]
        self._excluded = [glob_pattern(f"**/{glob}{below}") for glob in globs for below in ("", "/**")]
        self._respell = Respeller()

    def covers(self, uri: str) -> bool:
        """Whether the image would be listed if it still existed."""
        path = parse_uri(uri).path
        return any(source.covers(path) and not self._is_excluded(path, source) for source in self.sources)

    def __iter__(self) -> Iterator[pa.Table]:
        indexed: set[str] = set()
        with closing(KnownVersions()) as known:
            for batch in self.sample.draw(self._all(), self.schema) if self.sample else self._all():
                # A member with an offset is from a container that was listed itself.
                lacks_version = pc.and_(batch["source_version"].is_null(), batch["_offset"].is_null())
                if self.check_changes is False or not pc.any(lacks_version).as_py():
                    yield batch
                    continue
                members = batch["uri"].filter(pc.and_(lacks_version, is_member(batch["uri"]))).to_pylist()
                containers = {member.partition("::")[2] for member in members} - indexed
                if containers and self.versions_members:
                    self.needs_workers = True
                    yield batch.slice(0, 0)
                    self._index_into(known, sorted(containers))
                    indexed |= containers
                yield self._with_versions(batch, lacks_version.combine_chunks(), known)

    def _all(self) -> Iterator[pa.Table]:
        left = self.limit
        for source in self.sources:
            for batch in self._list_entries(source) if source.kind == "list" else self._images(source):
                batch = conform(batch.slice(0, left), self.schema)
                yield batch
                left = None if left is None else left - len(batch)
                if left == 0:
                    return

    def _is_excluded(self, path: str, source: Source) -> bool:
        """A glob may begin with the source's own name, but no folder above that counts."""
        below = path.removeprefix(files.parent(source.folder))
        return any(pattern.fullmatch(below) for pattern in self._excluded)

    def _why_skipped(self, path: str, source: Source) -> str | None:
        junk = junk_folder(path, source.path)
        return f"in {junk}" if junk else "excluded" if self._excluded and self._is_excluded(path, source) else None

    def _files(self, source: Source) -> Iterator[FileInfo]:
        if source.kind == "file":
            yield from filter(None, [files.stat(source.path)])
            return

        def on_unreadable(path: str, error: OSError) -> None:
            could_match = not source.glob or source.matches(path) or not files.suffix(path)
            if could_match and not self._why_skipped(path, source):
                self.unreadable.append((path, error))

        resolve_file, absent = files.resolver(), source.named_files()
        walk = files.walk if self.limit else files.walk_quickly
        for info in walk(source.path, on_unreadable, source.depth):
            is_output = self.output not in (None, source.path) and info.path.startswith(f"{self.output}/")
            is_exported = self.is_exported(info.path, source.path) and info.path not in absent
            if is_output or not source.matches(info.path):
                continue
            absent.discard(info.path)
            reason = "in an exported training set" if is_exported else self._why_skipped(info.path, source)
            if reason:
                self.skipped.add(reason, info.path)
            else:
                yield info._replace(path=resolve_file(info.path))
        self.unreadable += [(path, FileNotFoundError("it does not exist")) for path in sorted(absent)]

    def _images(self, source: Source) -> Iterator[pa.Table]:
        images: list[FileInfo] = []
        containers: list[FileInfo] = []
        for info in self._files(source):
            if source.opens(info.path):
                containers.append(info)
            elif source.kind == "file" or may_be_image(info.path):
                images.append(info)
            else:
                self.skipped.add(files.suffix(info.path) or "without a suffix", info.path)
            if len(images) == min(_BATCH_ROWS, self.limit or _BATCH_ROWS):
                yield _file_items(images)
                images = []
        self.needs_workers |= bool(containers)
        yield _file_items(images)
        for info, index in zip(containers, self.index_containers(containers), strict=True):
            yield from self._members(info, index)

    def _members(self, container: FileInfo, index: Index) -> Iterator[pa.Table]:
        items = index.distinct_items()
        self.skipped.add("with a name that comes again", container.path, len(index.items) - len(items))
        self.skipped.update(index.skipped)
        if index.problem:
            self.unreadable.append((container.path, index.problem))
            yield _file_items([container])  # It gets an error row of its own.
            # Without a version a member counts as unchanged, so that damage costs no caption.
            yield items.drop_columns("source_version")
            return
        self.whole_containers.append(file_uri(container.path))
        if not len(items):
            self.skipped.add("without images inside", container.path)
        yield items

    def _list_entries(self, source: Source) -> Iterator[pa.Table]:
        for batch in lists.read_list(source.path, self.skipped, source.image_column):
            if self.split:
                names = pc.utf8_lower(pc.utf8_trim_whitespace(batch["split"].cast(pa.string())))
                same = [name for name, split in SPLIT_NAMES.items() if split == self.split]
                batch = batch.filter(pc.is_in(names, value_set=pa.array(same)))
            if self._excluded:
                batch = batch.filter(pa.array([self._keeps(uri, source) for uri in batch["uri"].to_pylist()], "bool"))
            yield self._extra_columns.as_stored(batch.slice(0, self.limit))

    def _keeps(self, uri: str, source: Source) -> bool:
        is_excluded = self._is_excluded(parse_uri(uri).path, source)
        self.skipped.add("excluded", uri, is_excluded)
        return not is_excluded

    def _index_into(self, known: KnownVersions, containers: Sequence[str]) -> None:
        for index in self.index_containers(list(filter(None, look_up(containers)))):
            if not index.problem:  # Without a version a member counts as unchanged, so that damage costs no caption.
                items = index.items.filter(index.items["source_version"].is_valid()).to_pydict()
                known.add(zip(items["uri"], items["_size"], items["source_version"], strict=True))

    def _with_versions(self, batch: pa.Table, wanted: pa.Array, known: KnownVersions) -> pa.Table:
        """The wanted entries get their versions, and each file's `uri` is spelled as the file system spells it."""
        uris = batch["uri"].filter(wanted).to_pylist()
        # Most entries of a large list are local files that are just where it says.
        facts = local.stat_many(uris)
        sizes, versions, stamps = facts[0::3], facts[1::3], facts[2::3]
        columns: dict[str, Sequence[object]] = {"_size": sizes, "source_version": versions, STAMP: stamps}
        if None in versions:
            others = [place for place, version in enumerate(versions) if version is None]
            for place, info in zip(others, self._look_up_others(batch.filter(wanted).take(others), known), strict=True):
                if info:
                    uris[place], sizes[place], versions[place], stamps[place] = info
            columns["uri"] = uris
        for name, values in columns.items():
            old = batch[name].combine_chunks()
            new = pc.coalesce(pc.replace_with_mask(old, wanted, pa.array(values, old.type)), old)
            batch = batch.set_column(batch.column_names.index(name), name, new)
        return batch

    def _look_up_others(self, entries: pa.Table, known: KnownVersions) -> list[_Found | None]:
        uris = entries["uri"].to_pylist()
        found: dict[str, _Found] = {
            **known.find(uri for uri in uris if uri.startswith(MEMBER_SCHEMES)),
            **known.find_objects(list(filter(files.is_remote, uris))),
        }
        left = [uri for uri in uris if uri not in found]
        for uri, info in zip(left, look_up(left, self._respell if self.respell else None), strict=True):
            if info:
                found[uri] = info._replace(path=file_uri(info.path))
        if self.check_changes:  # By default it would double the requests to other people's servers.
            urls = entries.filter(pa.array(map(is_url, uris), pa.bool_()))
            for uri, version in zip(urls["uri"].to_pylist(), self._url_versions(urls), strict=True):
                found[uri] = (uri, None, version, None)
        return list(map(found.get, uris))

    def _url_versions(self, entries: pa.Table) -> list[str | None]:
        def version(url: str) -> str | None:
            """If the server gives none, the content tells, as it does when the photo is captioned."""
            with suppress(OSError):
                if told := downloader.version(url):
                    return told
                data, told = downloader.read(url, self.urls.max_url_bytes)
                return told or content_version(data)
            return None

        with closing(Downloader(self.urls)) as downloader, ThreadPoolExecutor(32) as pool:
            return list(pool.map(version, listed_names(entries)))


def look_up(uris: Sequence[str], respell: Respeller | None = None) -> list[FileInfo | None]:
    """None for a file that cannot be found, for a container's member, and for a URL."""

    def find(uri: str) -> FileInfo | None:
        if uri.startswith(MEMBER_SCHEMES) or is_url(uri):
            return None
        path = parse_uri(uri).path
        try:
            info = files.stat(path)
            meant = respell(path) if respell and not info else None
            return files.stat(files.resolve(meant)) if meant else info
        except ConnectionError:
            raise
        except (OSError, ValueError):  # Reading it will give the row its error.
            return None

    if not any(map(files.is_remote, uris)):
        return list(map(find, uris))
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(find, uris))


def _file_items(found: Sequence[FileInfo]) -> pa.Table:
    uris, versions = [file_uri(info.path) for info in found], [info.version for info in found]
    sizes, stamps = [info.size for info in found], [info.stamp for info in found]
    return pa.table({"uri": uris, "source_version": versions, "_size": sizes, STAMP: stamps})
