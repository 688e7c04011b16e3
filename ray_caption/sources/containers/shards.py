"""Reading a tar shard from end to end, and noticing damage that `tarfile` would take for the end."""

import tarfile
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO, NamedTuple

from ray_caption.errors import DamagedFileError
from ray_caption.storage import files

_END_MARK = 2 * tarfile.BLOCKSIZE
_MAX_HEADER_BYTES = 2**20
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh91AY&": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "Zstandard"}


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    read: Callable[[], bytes]
    """Works while the shard is being iterated."""


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_Header":
        """`tarfile` would read a long name of any claimed size into memory, and follow a negative size for ever."""
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (not header.isfile() and header.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return header


def sample_key(name: str) -> str:
    """WebDataset's: all that comes before the first dot of a file's name."""
    return files.join(files.parent(name), files.name(name).partition(".")[0])


def check_uncompressed(path: str, start: bytes) -> None:
    """By a shard's first bytes. Members of a compressed one cannot be read by their place, as workers must."""
    for mark, compression in _COMPRESSIONS.items():
        if start.startswith(mark):
            raise DamagedFileError(f"{path} is compressed with {compression}. Unpack it to a plain .tar, or a folder.")


def shard_members(path: str) -> Iterator[Member]:
    """Every file that can be found, also beyond damage. After the last, a damaged shard raises DamagedFileError."""
    with files.open_read(path) as file:
        size = file.seek(0, 2)
        file.seek(0)
        start = file.read(tarfile.RECORDSIZE)
        # Zeros of any other length are a download that never began.
        if size in (_END_MARK, tarfile.RECORDSIZE) and not any(start):
            return
        check_uncompressed(path, start)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True, tarinfo=_Header) as shard:
                damaged_at = yield from _members(shard, file, size)
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise DamagedFileError(f"{path} is not a whole, uncompressed tar shard ({error}).") from None
    if damaged_at is not None:
        raise DamagedFileError(
            f"{path} is not a whole, uncompressed tar shard (it is cut short or damaged from byte {damaged_at:,})."
        )


def _members(shard: tarfile.TarFile, file: BinaryIO, size: int) -> Generator[Member, None, int | None]:
    """Returns where the first damage is."""
    end, damaged_at = 0, None
    earlier: dict[str, tarfile.TarInfo] = {}
    for header in shard:
        if header.offset != end and damaged_at is None and not _is_padding(file, end, header.offset):
            damaged_at = end
        if shard.offset <= header.offset or header.offset_data + header.size * header.isfile() > size:
            return header.offset if damaged_at is None else damaged_at
        end = shard.offset
        # A hard link shares an earlier member's data.
        stored = earlier[header.name] = earlier.get(header.linkname, header) if header.islnk() else header
        if stored.isfile():

            def read(offset: int = stored.offset_data, length: int = stored.size) -> bytes:
                file.seek(offset)
                return file.read(length)

            yield Member(header.name, stored.offset_data, stored.size, read)
    if damaged_at is None and not (earlier and _is_padding(file, end, size)):
        return end
    return damaged_at


def _is_padding(file: BinaryIO, start: int, stop: int) -> bool:
    """An archive ends in two blocks of zeros, and is then filled up to a whole record. `cat` may join several."""
    records = (tarfile.RECORDSIZE, stop & -stop)  # `tar -b` can make a record any power of two.
    padding = stop - start - _END_MARK
    if not (-tarfile.BLOCKSIZE <= padding <= 0 or any(0 < padding < each and stop % each == 0 for each in records)):
        return False
    file.seek(start)
    return not file.read(stop - start).strip(b"\0")
