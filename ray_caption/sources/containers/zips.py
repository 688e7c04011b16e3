"""Images in a zip archive. Its directory has each member's size and CRC-32, so a listing reads no image."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ray_caption.errors import DamagedFileError
from ray_caption.sources.folders import junk_folder
from ray_caption.sources.uris import is_image_name
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo, FileTooLargeError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)
_ENCRYPTED = 0x1


@contextmanager
def _open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    with files.open_read(path) as file:
        try:
            archive = zipfile.ZipFile(file)
        except _DAMAGE as error:
            if isinstance(error.__context__, ConnectionError):  # zipfile takes a failed read for damage.
                raise error.__context__ from None
            raise DamagedFileError(f"{path} is not a whole zip archive ({error}).") from None
        yield archive


def zip_version(member: zipfile.ZipInfo) -> str:
    return f"{member.file_size}-{member.CRC:08x}"


def zip_images(path: str) -> list[zipfile.ZipInfo]:
    with _open_zip(path) as archive:
        return [
            each for each in archive.infolist() if is_image_name(each.filename) and not junk_folder(each.filename, "")
        ]


def read_zip_members(path: str, names: Iterable[str], max_bytes: int) -> Iterator[bytes | OSError | DamagedFileError]:
    """Each member's content, or its own fault."""
    with _open_zip(path) as archive:
        for name in names:
            try:
                yield _read(archive, archive.getinfo(name), max_bytes)
            except KeyError:
                yield FileNotFoundError(f"{path} has no member {name}")
            except _DAMAGE as error:
                yield DamagedFileError(f"It is damaged inside {path} ({error}).")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, max_bytes: int) -> bytes | OSError | DamagedFileError:
    if member.file_size > max_bytes:
        return FileTooLargeError(FileInfo(member.filename, member.file_size, zip_version(member)), max_bytes)
    if member.flag_bits & _ENCRYPTED:
        return PermissionError("it is encrypted")
    # zipfile does not bound what the other methods unpack.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return DamagedFileError("It is compressed by another method than Deflate. Pack the archive again.")
    if member.header_offset < 0:
        raise zipfile.BadZipFile("it begins before the archive does")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)
