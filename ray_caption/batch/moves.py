"""Photos that have moved: noticing it, and rewriting their rows in place of captioning them again."""

from collections import Counter
from collections.abc import Callable, Sequence

import pyarrow as pa

from ray_caption.artifacts.journal import Journal
from ray_caption.artifacts.provenance import GIVEN_TOPICS, checksums, forget_notes, read_notes, save_notes
from ray_caption.batch.plan import Plan
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.sources.finding import Source
from ray_caption.sources.listing import look_up
from ray_caption.sources.uris import file_uri, image_name, is_url, member_uri, parse_uri
from ray_caption.storage import files
from ray_caption.storage.tables import CHECKSUM, STAMP, PartTable, conform, read_parquet

_WORTH_A_WARNING = 10
_NO_SUCH_STAMP = -1


def check_for_move(plan: Plan, prune: bool) -> None:
    """Refuse new photos that have the names and sizes of rows whose photos are gone."""
    if not plan.spool.is_whole:
        if all(look_up([file_uri(_path(uri)) for uri, _ in _unlisted_sample(plan)])):
            return
        plan.grow(to_the_end=True)  # Some photos are gone, and they may come under new paths.
    sample = _unlisted_sample(plan)
    by_name: dict[str, list[tuple[str, str | None]]] = {}
    for uri, version in sample:
        by_name.setdefault(image_name(uri), []).append((uri, version))
    moves: Counter[tuple[str, str]] = Counter()
    examples = {}
    for uri, version in plan.new_images() if sample else []:
        for old_uri, old_version in by_name.get(image_name(uri), []):
            if not is_url(uri) and _may_be_same(old_uri, old_version, uri, version):
                move = _differing_folders(parse_uri(old_uri).path, parse_uri(uri).path)
                moves[move] += 1
                examples[move] = old_uri
    for (old, new), count in moves.most_common(1):
        example = examples[old, new]
        is_gone = look_up([file_uri(parse_uri(example).path)]) == [None]
        if 2 * count < len(sample) or not (is_gone or count >= _WORTH_A_WARNING):
            return
        root = files.common_folder(source.folder for source in plan.listing.sources)
        is_whole_input = files.is_under(root, new)
        setting = old + root.removeprefix(new) if is_whole_input else f"{old}={new}"
        advice = f"The photos in {new} look like those that the output has from {old}. "
        advice += f"To keep their captions under the new paths, use `moved_from={setting}`."
        # Within the input, a move is an ordinary change: the new paths are captioned, and the old ones have vanished.
        is_ordinary = plan.listing.covers(example) and (prune or not is_whole_input)
        if is_gone and not is_ordinary and all(map(files.name, (old, new))):
            raise InputError(f"{advice} If they are other photos, use another output folder.")
        log.warning("%s", advice)


def move_rows(
    table: PartTable,
    moved_from: str,
    sources: Sequence[Source],
    run_id: str,
    stale_before: str,
    confirm_lock: Callable[[], None],
) -> tuple[str, str]:
    """`moved_from` is the input's old folder, or OLD=NEW. Returns both folders.

    Each part is one atomic step, so this can be run again after a kill.
    A row with a checksum keeps its old version, so the plan reads the new file to see whether it is the same photo.
    """
    old, new = files.resolve(moved_from), files.common_folder(source.folder for source in sources)
    for at in (at for at, character in enumerate(moved_from) if character == "="):  # Folders have "=" in names too.
        if at and moved_from[at + 1 :] and files.is_folder(files.resolve(moved_from[at + 1 :])):
            old, new = files.resolve(moved_from[:at]), files.resolve(moved_from[at + 1 :])
    present = {
        uri for part in table.read(["uri"]) for uri in part["uri"].to_pylist() if files.is_under(_path(uri), new)
    }
    moved = unverified = 0
    journal = Journal(table.folder)
    for part in table.parts():
        rows = conform(read_parquet(part), table.schema)
        uris, versions = rows["uri"].to_pylist(), rows["source_version"].to_pylist()
        places = [place for place, uri in enumerate(uris) if files.is_under(_path(uri), old)]
        targets = [_with_path(uris[place], new + _path(uris[place]).removeprefix(old)) for place in places]
        sums, run_ids = _checksums_before_move(part, rows, places), rows["run_id"].to_pylist()
        keep, changed, new_versions = [True] * len(rows), [], {}
        for place, target, found in zip(places, targets, look_up([file_uri(_path(t)) for t in targets]), strict=True):
            if found is None or target == uris[place]:
                continue  # Only a row whose photo is there moves, so a wrong folder harms nothing.
            can_verify = sums[place] is not None and found.stamp is not None
            is_file = parse_uri(target).kind == "file" and not can_verify
            if is_file and versions[place] and _may_be_same(uris[place], versions[place], target, found.version):
                unverified += found.stamp is not None or found.version != versions[place]
                new_versions[uris[place], versions[place]] = found.version
                versions[place] = found.version  # Copying gives a file a new time.
            uris[place], keep[place] = target, target not in present
            if run_ids[place] >= stale_before:  # An export of the latest changes must have the new path.
                run_ids[place] = run_id
            changed.append(place)
        if changed:
            confirm_lock()
            notes = read_notes(part, rows["uri"])
            old_uris = rows["uri"].take(changed)
            for name, values in {"uri": uris, "source_version": versions, "run_id": run_ids}.items():
                rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, pa.string()))
            # No file has this stamp, so each is read. A row without a checksum starts afresh, without a stamp.
            stamps = pa.array([_NO_SUCH_STAMP if each else None for each in sums], pa.int64())
            columns = {"uri": uris, STAMP: stamps, CHECKSUM: sums, GIVEN_TOPICS: notes[GIVEN_TOPICS]}
            save_notes(part, pa.table(columns).take(pa.array([place for place in changed if keep[place]], pa.int64())))
            new_uris = dict(zip(old_uris.to_pylist(), (uris[place] for place in changed), strict=True))
            with journal.moving(new_uris, new_versions):
                table.write_part(part, rows.filter(keep))
            forget_notes(part, old_uris)
            moved += len(changed)
    _move_rowless_entries(journal, old, new, present)
    if not moved and not present:
        raise InputError(f"{table.folder} has no row under {old} whose photo is now under {new}. Check `moved_from`.")
    log.info("Moved %s from %s to %s", counted(moved, "row"), old, new)
    if unverified:
        log.warning("%s had no checksum to compare, and moved by name and size alone", counted(unverified, "row"))
    return old, new


def _move_rowless_entries(journal: Journal, old: str, new: str, present: set[str]) -> None:
    """The photos may have been captioned under their new paths already, and their old rows pruned."""
    uris = {entry.uri for entry in journal.entries if files.is_under(_path(entry.uri), old)} - present
    targets = {uri: _with_path(uri, new + _path(uri).removeprefix(old)) for uri in uris}
    with journal.moving({uri: target for uri, target in targets.items() if target in present}, {}):
        pass


def _checksums_before_move(part: str, rows: pa.Table, places: Sequence[int]) -> list[str | None]:
    """Those that were noted. For a row without one, the old file serves if it is still there and unchanged."""
    sums: list[str | None] = read_notes(part, rows["uri"])[CHECKSUM].to_pylist()
    uris, versions = rows["uri"].to_pylist(), rows["source_version"].to_pylist()
    lacking = [place for place in places if sums[place] is None and not files.is_remote(uris[place])]
    old_uris = [uris[place] for place in lacking]
    stamps = [
        info.stamp if info and info.version == versions[place] else None
        for place, info in zip(lacking, look_up(old_uris), strict=True)
    ]
    for place, checksum in zip(lacking, checksums(old_uris, stamps), strict=True):
        sums[place] = checksum
    return sums


def _unlisted_sample(plan: Plan) -> list[tuple[str, str | None]]:
    return [(uri, version) for uri, version in plan.backlogs[0].unlisted_sample if not is_url(uri)]


def _may_be_same(old_uri: str, old_version: str | None, uri: str, version: str | None) -> bool:
    """A local file's version begins with its size. It cannot be compared with an object store's."""
    if version is None or old_version is None or files.is_remote(old_uri) != files.is_remote(uri):
        return parse_uri(old_uri).member == parse_uri(uri).member
    return old_version.partition("-")[0] == version.partition("-")[0]


def _differing_folders(old: str, new: str) -> tuple[str, str]:
    """What is left of two paths without the ending that they share."""
    while files.name(old) == files.name(new) and all(files.name(files.parent(path)) for path in (old, new)):
        old, new = files.parent(old), files.parent(new)
    return old, new


def _path(uri: str) -> str:
    return parse_uri(uri).path


def _with_path(uri: str, path: str) -> str:
    address = parse_uri(uri)
    return file_uri(path) if address.kind == "file" else member_uri(address.kind, address.member, path)
