"""Annotations as a table: which columns hold what, and how rows become images."""

import ast
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from ray_caption.datasets.annotations.dataset import AnnotatedImage, Columns, Dataset, caption_text, id_text, split_name
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.containers.parquet_images import cells, image_column
from ray_caption.sources.photo_columns import URI_COLUMNS
from ray_caption.sources.text_tables import plain_name
from ray_caption.sources.uris import is_image_name, member_uri, parse_uri
from ray_caption.storage import files
from ray_caption.storage.tables import open_parquet
from ray_caption.storage.text_files import open_lines, parse_json

_IMAGE_NAMES = re.compile(r"(image|img|photo|picture|pic)(name|file|filename|path|id)?|name|id|images")
_CAPTION_NAMES = "captionstr text comment sentence description alt alttext raw txt prompt label annotation"
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SPLIT_NAMES = ("split", "set", "subset", "partition")
_EXPORT_MARKS = (*(f"{'generated_' * joins}caption_model_id" for joins in (3, 2, 1, 0)), "run_id")
_GENERATED_MARK = re.compile(r"(generated_)+caption_model_id")
_CHAT_KEYS = ("conversations", "messages")
_IS_CHAT = "_is_chat"
"""A key that marks the rows that were made from chats."""
_JSON_ROW = '{"file_name": "a.jpg", "caption": "A dog."}'
JSON_SHAPE = f"[{_JSON_ROW}, ...]"
_SHAPES = {".json": JSON_SHAPE, ".jsonl": _JSON_ROW, ".ndjson": _JSON_ROW}
_CSV_SHAPE = "the columns file_name and caption."

Row = tuple[str, Mapping[str, Any]]
"""Where it stands, such as "line 3", and its cells by column."""


class Layout(NamedTuple):
    """The names of the columns that hold a table's images, captions and splits."""

    image: str
    captions: list[str]
    split: str | None


def _how_unlikely(name: str) -> tuple[bool, ...]:
    return name.endswith("id"), name == "name", name == "images"


def find_image_column(names: Sequence[str], given: Columns) -> str | None:
    by_plain = {plain_name(name): name for name in reversed(names)}
    usual = [
        *URI_COLUMNS,
        *sorted(filter(_IMAGE_NAMES.fullmatch, by_plain), key=_how_unlikely),
    ]
    return next(
        (by_plain[name] for name in ([plain_name(given.image)] if given.image else usual) if name in by_plain), None
    )


def find_caption_columns(names: Sequence[str], given: Columns) -> list[list[str]]:
    """The candidates. Each is a column, or a numbered family such as caption_1 to caption_5."""
    if given.prefers_generated and not given.caption and (marks := list(filter(_GENERATED_MARK.fullmatch, names))):
        generated = max(marks, key=len).removesuffix("_model_id")
        return [[generated]] if generated in names else []
    families = [
        [name for name in names if re.fullmatch(rf"(image|img|photo)?{re.escape(stem)}s?\d*", plain_name(name))]
        for stem in ([plain_name(given.caption)] if given.caption else ["caption", *_CAPTION_NAMES.split()])
    ]
    return families[:1] if families[0] else list(filter(None, families))


def find_layout(path: str, names: Sequence[str], given: Columns, image: str | None = None) -> Layout:
    image, captions = image or find_image_column(names, given), find_caption_columns(names, given)
    listed = ", ".join(map(repr, names[:12]))
    for kind, found in (("image", image), ("caption", captions)):
        if not found:
            wanted = f"named {getattr(given, kind)}" if getattr(given, kind) else f"of {kind}s"
            raise InputError(
                f"{path} has no column {wanted} among {listed}. Name it in `{kind}_column`, "
                f"or give the file this shape: {_SHAPES.get(files.suffix(path), _CSV_SHAPE)}"
            )
    if len(captions) > 1:
        raise InputError(
            f"{path} may have its captions in {captions[0][0]} or {captions[1][0]}. Name one in `caption_column`."
        )
    assert image is not None
    twice = [name for name in (image, *captions[0]) if names.count(name) > 1]
    if twice:
        raise InputError(f"{path} has two columns named {twice[0]}. Rename one, or number them.")
    return Layout(image, captions[0], next((name for name in names if plain_name(name) in _SPLIT_NAMES), None))


def from_rows(path: str, layout: Layout, rows: Iterable[Row]) -> Dataset:
    log.info("%s: photos from %r, captions from %s", path, layout.image, ", ".join(map(repr, layout.captions)))
    images: dict[str, AnnotatedImage] = {}
    left_out = Counter[str]()
    for place, row in rows:
        where = f"{path}, {place},"
        try:
            captions = [text for name in layout.captions for text in _captions(row.get(name))]
            cell = row.get(layout.image)
            named = [id_text(each) for each in (cell if isinstance(cell, list) else [cell]) if each is not None]
        except TypeError as error:
            raise InputError(f"{where} cannot be read: {error}.") from None
        file = named[0] if named else ""
        if len(named) > 1:  # Its text compares them, or tells a story, and is the caption of none.
            left_out["rows with several images"] += 1
            continue
        if not file:
            if _IS_CHAT in row:  # Such sets mix in talk without any picture.
                left_out["rows without an image"] += 1
            elif any(captions):
                raise InputError(f"{where} has a caption and no image. Name the image in every row.")
            continue
        split = split_name(layout.split and row.get(layout.split), where)
        image = images.setdefault(file, AnnotatedImage(file, file, split))
        if split and (image.split or split) != split:
            raise InputError(f"{where} puts {file} in {split}, and an earlier row in {image.split}. Choose one.")
        image.split = image.split or split
        image.captions += captions
        image.export_mark = _export_mark(row)
    return Dataset("table", path, list(images.values()), left_out=left_out)


def _export_mark(row: Mapping[str, Any]) -> str | None:
    """Other tools have a `run_id` too, so it counts only beside a `model_id`."""
    names = _EXPORT_MARKS if "model_id" in row else _EXPORT_MARKS[:-1]
    return next((str(row[name]) for name in names if row.get(name)), None)


def _captions(cell: Any) -> list[str]:
    if isinstance(cell, str) and cell.strip().startswith(("['", '["')):  # How pandas writes a list into a CSV file
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # An array is written without commas, and Python would join its strings into one.
            listed = ast.literal_eval(cell.strip())
            cell = [ast.literal_eval(text) for text in _STRING.findall(cell)] if isinstance(listed, list) else cell
    return [caption_text(text).strip() for text in (cell if isinstance(cell, list) else [cell]) if text is not None]


def from_records(path: str, records: Iterable[tuple[str, Any]], given: Columns) -> Dataset:
    """JSON objects, each with its place. The first thousand decide which keys are the columns."""

    def flat(place: str, record: Any) -> Row:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place}, is not an object with an image and a caption, such as {_JSON_ROW}.")
        return place, _flattened(record)

    rows = itertools.starmap(flat, records)
    first = list(itertools.islice(rows, 1000))
    for place, row in rows if first and all(_is_talk_only(row, given) for _, row in first) else []:
        first.append((place, row))
        if not _is_talk_only(row, given):
            break
    if not first:
        raise InputError(f"{path} holds no captions.")
    layout = find_layout(path, list(dict.fromkeys(key for _, row in first for key in row if key != _IS_CHAT)), given)
    return from_rows(path, layout, itertools.chain(first, rows))


def _is_talk_only(row: Mapping[str, Any], given: Columns) -> bool:
    return _IS_CHAT in row and not find_image_column([key for key in row if key != "id"], given)


def _from_chat(record: dict[str, Any], key: str) -> dict[str, Any]:
    """ShareGPT's turns or OpenAI's. Later answers are to questions, and are no captions."""
    texts, images = [], []
    for turn in record[key]:
        content = turn.get("value", turn.get("content")) or []
        parts = [{"text": content}] if isinstance(content, str) else content
        if turn.get("from", turn.get("role")) in ("gpt", "assistant"):
            texts = [part["text"] for part in parts if part.get("text")]
            break
        shown = (part.get("image") or part.get("image_url") for part in parts)
        images += [each["url"] if isinstance(each, dict) else each for each in shown if each]
    caption = " ".join(texts)
    # The key of the turns gives the caption too, for a user who names it as the column.
    return {"caption": caption} | ({"images": images} if images else {}) | record | {key: caption, _IS_CHAT: True}


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Chats and Label Studio's records keep their captions deep inside."""
    with suppress(KeyError, TypeError, AttributeError, StopIteration):
        for key in _CHAT_KEYS:
            if isinstance(record.get(key), list):
                return _from_chat(record, key)
        if "annotations" in record and "data" in record:
            done = [each for each in record["annotations"] if not each.get("was_cancelled")]
            results = [result for each in done for result in each["result"] if result["type"] == "textarea"]
            image = next(each for each in record["data"].values() if isinstance(each, str) and is_image_name(each))
            return {"image": image, "caption": [text for result in results for text in result["value"]["text"]]}
    return record


def read_json_lines(path: str, given: Columns) -> Dataset:
    with open_lines(path) as lines:
        places = ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())
        return from_records(path, ((place, parse_json(line, f"{path}, {place},")) for place, line in places), given)


def read_parquet_table(path: str, given: Columns) -> Dataset:
    with open_parquet(path) as parquet:
        schema = parquet.schema_arrow
        embedded = image_column(schema, path)
        if given.image and plain_name(given.image) != plain_name(embedded or ""):
            embedded = None
        layout = find_layout(path, schema.names, given, embedded)
        is_download = {"status", "key", "url"} <= set(schema.names)  # As img2dataset writes them
        wanted = [layout.image, *layout.captions, layout.split, "status" if is_download else None]
        wanted += [name for name in (*_EXPORT_MARKS, "model_id") if name in schema.names]
        columns = [name for name in dict.fromkeys(wanted) if name and name != embedded]
        uris = defaultdict(list)
        for cell in cells(parquet, path) if embedded and _needs_a_look(schema.field(embedded).type) else []:
            uris[cell.row].append(cell.uri(path))
        failed = 0

        def rows() -> Iterator[Row]:
            nonlocal failed
            batches = parquet.iter_batches(columns=columns, use_threads=False)
            for number, record in enumerate(record for batch in batches for record in batch.to_pylist()):
                if is_download and record["status"] != "success":
                    failed += 1
                elif embedded:
                    own = uris[number] if uris else [member_uri("parquet", str(number), path)]
                    yield from ((f"row {number}", record | {embedded: uri}) for uri in own)
                else:
                    yield f"row {number}", record

        dataset = from_rows(path, layout, rows())
    dataset.left_out["not downloaded"] += failed
    for image in dataset.images if embedded else []:
        address = parse_uri(image.file)
        image.id = f"{files.name(path)}/{address.member or image.file.removeprefix(files.parent(path) + '/')}"
    return dataset


def _needs_a_look(kind: pa.DataType) -> bool:
    """Whether a row may hold several images, or only a path."""
    return kind not in (pa.binary(), pa.large_binary())
