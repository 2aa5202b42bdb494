"""What the readers of all the formats share: a file's bytes, and the words for one that is not whole."""

from pathlib import Path

from .._errors import VoxcError
from .packing import GZIP_SIGNATURE, unpacked


def scan_bytes(path: Path, count: int = -1) -> bytes:
    """All of a file, or its start, which is neither empty nor a pointer."""
    try:
        with path.open("rb") as file:
            content = file.read(count)
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; check the path of the input") from error
    if not content:
        raise VoxcError(f"{path} is empty; copy it again")
    if content.startswith(b"version https://git-lfs"):
        raise VoxcError(f"{path} is a Git LFS pointer, not the scan itself; fetch that with `git lfs pull`")
    return content


def unzipped_bytes(path: Path) -> bytes:
    """All of a file that gzip may have packed. nibabel would stop at the last voxel, before gzip's checksum."""
    content = scan_bytes(path)
    # A plain .img starts with a voxel, which may be any number.
    is_packed = content.startswith(GZIP_SIGNATURE) and path.suffix.lower() != ".img"
    try:
        return unpacked(content) if is_packed else content
    except ValueError as error:
        raise VoxcError(f"{path} is damaged or incomplete ({error}); copy it again") from error


def damaged(path: Path, kind: str, cause: object = "") -> VoxcError:
    detail = " ".join(str(cause).split())[:200]
    return VoxcError(
        f"{path} is damaged, incomplete or no {kind} file{f' ({detail})' * bool(detail)}; copy or convert it again"
    )


def numbered_files(words: list[str], most: int) -> list[str]:
    """The names that a detached header means by "slice%03d.raw FIRST LAST STEP", up to `most` of them."""
    first, last, step = map(int, words[1:4])
    return [words[0] % number for number in range(first, last + (1 if step > 0 else -1), step)[:most]]
