"""gzip, by ISA-L, which unpacks twice as fast as zlib and packs labels over ten times as fast."""

from typing import IO, BinaryIO, cast

GZIP_SIGNATURE = b"\x1f\x8b"
_LEVEL = 1
_LEAST_BYTES_FOR_THREADS = 128 << 20  # ISA-L's threads take up to 0.1 s to stop, in which one packs about this much


def unpacked(content: bytes) -> bytes:
    """A gzip stream has to be unpacked in order, so this takes one thread. It raises ValueError for a damaged one."""
    from isal import igzip, isal_zlib

    try:
        return cast(bytes, igzip.decompress(content))
    except (OSError, EOFError, isal_zlib.error) as error:
        raise ValueError(str(error)) from error


def packing(file: BinaryIO, size: int, threads: int) -> IO[bytes]:
    """A stream that packs about `size` bytes into the file, with no date, and the same on any number of threads."""
    from isal import igzip, igzip_threaded

    if size < _LEAST_BYTES_FOR_THREADS:
        return cast(IO[bytes], igzip.IGzipFile("", "wb", _LEVEL, file, 0))
    return cast(IO[bytes], igzip_threaded.open(file, "wb", _LEVEL, threads=threads))
