"""Images in a zip archive. Its directory has each member's size and CRC-32, so a listing reads no image."""

import functools
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import chardet

from ray_caption.errors import DamagedFileError
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo, FileTooLargeError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError, struct.error)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_UNICODE_PATH = 0x7075
"""The extra field in which WinRAR and Info-ZIP repeat a name in UTF-8."""
_CODE_PAGES = ["cp850", "cp866", "cp932", "gb18030", "cp949"]
"""Those of Windows' zips in Western Europe, Russia, Japan, China and Korea."""
_MIN_CONFIDENCE = 0.08
_DEFLATE64 = 9
"""Windows uses it in archives of over 2 GB."""
_OTHER_METHODS = {12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ZipMember(NamedTuple):
    """What the archive's directory says of one file."""

    name: str
    offset: int
    size: int
    packed_size: int
    crc: int
    method: int
    is_encrypted: bool
    cp437_name: str
    """The name as tools that know no other code page show it. A list, or a stored row, may have it so."""

    @property
    def version(self) -> str:
        return f"{self.size}-{self.crc:08x}"


def zip_members(path: str) -> list[ZipMember]:
    with files.open_read(path) as file:
        try:
            entries = [entry for entry in zipfile.ZipFile(file).infolist() if not entry.filename.endswith("/")]
        except _DAMAGE as error:
            if isinstance(error.__context__, ConnectionError):  # zipfile takes a failed read for damage.
                raise error.__context__ from None
            raise DamagedFileError(f"{path} is not a whole zip archive ({error}).") from None
    return [
        ZipMember(
            name=name,
            offset=entry.header_offset,
            size=entry.file_size,
            packed_size=entry.compress_size,
            crc=entry.CRC,
            method=entry.compress_type,
            is_encrypted=bool(entry.flag_bits & _ENCRYPTED),
            cp437_name=entry.filename,
        )
        for name, entry in zip(_real_names(entries), entries, strict=True)
    ]


def _real_names(entries: Sequence[zipfile.ZipInfo]) -> list[str]:
    """macOS writes UTF-8 without saying so, and an older Windows writes its own code page."""
    names = list(map(_unicode_name, entries))
    legacy = [name for name in names if isinstance(name, bytes)]
    found = chardet.detect(b"\n".join(legacy), include_encodings=_CODE_PAGES) if legacy else None
    # An accent or two fit any code page.
    code_page = found["encoding"] if found and found["confidence"] >= _MIN_CONFIDENCE else None
    return [name if isinstance(name, str) else name.decode(code_page or "cp850", "backslashreplace") for name in names]


def _unicode_name(entry: zipfile.ZipInfo) -> str | bytes:
    """Its bytes, if the name is not in Unicode."""
    if entry.flag_bits & _UTF8_NAME or entry.orig_filename.isascii():
        return entry.filename
    written, extra = entry.orig_filename.encode("cp437"), entry.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_PATH and field[1:5] == struct.pack("<I", zlib.crc32(written)):
            written = field[5:] or written
    with suppress(UnicodeDecodeError):
        return written.decode()
    return written


@functools.lru_cache(maxsize=2)
def _directory(archive: FileInfo) -> dict[str, ZipMember]:
    """A worker gets many tasks from one archive, and parses its directory for the first only."""
    members = zip_members(archive.path)
    return {member.cp437_name: member for member in members} | {member.name: member for member in members}


def read_zip_members(path: str, names: Iterable[str], max_bytes: int) -> Iterator[bytes | OSError | DamagedFileError]:
    """Each member's content, or its own fault."""
    with files.open_read(path) as file:
        archive = files.stat(path)
        directory = _directory(archive) if archive else {}
        for name in names:
            if name not in directory:
                yield FileNotFoundError(f"{path} has no member {name}")
                continue
            try:
                yield _read(file, directory[name], max_bytes)
            except _DAMAGE as error:
                yield DamagedFileError(f"It is damaged inside {path} ({error}).")


def _read(file: BinaryIO, member: ZipMember, max_bytes: int) -> bytes | OSError | DamagedFileError:
    if member.size > max_bytes:
        return FileTooLargeError(FileInfo(member.name, member.size, member.version), max_bytes)
    if member.is_encrypted:
        return PermissionError("it is encrypted")
    if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _DEFLATE64):
        method = _OTHER_METHODS.get(member.method, f"method {member.method}")
        return DamagedFileError(f"It is compressed with {method}. Unpack the archive, and caption the folder.")
    if not 0 <= member.offset < 2**48:
        raise zipfile.BadZipFile("it begins outside the archive")
    file.seek(member.offset)
    mark, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if mark != b"PK\x03\x04":
        raise zipfile.BadZipFile("its header is not where the directory says")
    file.read(name_length + extra_length)
    # Deflate adds far less than this to data that it cannot shrink.
    data = _unpacked(file.read(min(member.packed_size, 2 * member.size + 1024)), member)
    if len(data) != member.size or zlib.crc32(data) != member.crc:
        raise zipfile.BadZipFile("its checksum is wrong")
    return data


def _unpacked(packed: bytes, member: ZipMember) -> bytes:
    """Never much more than the size that the directory gives."""
    if member.method == zipfile.ZIP_STORED:
        return packed
    if member.method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, member.size + 1)
    import inflate64

    # The library takes no limit, and a kilobyte can unpack to 30 MB. It never frees its input, so that is one buffer.
    inflater, data, piece = inflate64.Inflater(), bytearray(), bytearray(1024)
    for start in range(0, len(packed), len(piece)):
        piece[:] = packed[start : start + len(piece)].ljust(len(piece), b"\0")
        data += inflater.inflate(piece)
        if len(data) > member.size or inflater.eof:
            break
    return bytes(data)
