import io
import struct
import tarfile
import zlib

import inflate64

DEFLATE64 = 9


def write_tar(path, members):
    """`members` yields names with their bytes."""
    with tarfile.open(path, "w") as shard:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            shard.addfile(info, io.BytesIO(data))
    return path


def zip_bytes(members, method=0, extra=b""):
    """An archive as `zipfile` cannot write it: the names are bytes without the UTF-8 flag, and Deflate64 works."""
    body = directory = b""
    for name, data in members.items():
        if method == DEFLATE64:
            deflater = inflate64.Deflater()
            packed = deflater.deflate(data) + deflater.flush()
        else:
            packed = zlib.compress(data, wbits=-zlib.MAX_WBITS) if method else data
        fields = struct.pack(
            "<5H3I2H", 21, 0, method, 0, 33, zlib.crc32(data), len(packed), len(data), len(name), len(extra)
        )
        directory += b"PK\1\2\25\0" + fields + struct.pack("<10xI", len(body)) + name + extra
        body += b"PK\3\4" + fields + name + extra + packed
    return (
        body + directory + struct.pack("<4s4x2H2I2x", b"PK\5\6", len(members), len(members), len(directory), len(body))
    )
