"""MetaImage and GIPL files, and NRRD results, through SimpleITK. Their arrays are (channels, X, Y, Z) here."""

import contextlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._system.files import utf8_paths
from .grid import Grid, completed
from .reading import damaged, numbered_files, scan_bytes
from .units import millimetres_in

_READERS = {"MetaImage": "MetaImageIO", "GIPL": "GiplImageIO"}
_HEADER_BYTES = 1 << 16
_MOST_FILES = 1 << 16
_DATA_FILE = re.compile(rb"^ *ElementDataFile *[=:] *(.*?)\s*?\n", re.MULTILINE)  # a MetaImage's last field
_SPACING = re.compile(rb"^ *Element(Spacing|Size) *[=:]", re.MULTILINE)
_UNIT = re.compile(rb"^ *DistanceUnits *[=:](.*)", re.MULTILINE)
_GIPL_HEADER_BYTES = 256


def read_itk(path: Path, kind: str) -> tuple[Array, Grid]:
    start = scan_bytes(path, _HEADER_BYTES)
    for data_file in metaimage_data_files(path) if kind == "MetaImage" else ():
        if not any(data_file.with_name(data_file.name + packed).exists() for packed in ("", ".gz", ".Z")):
            raise VoxcError(f"{path} has its voxels in {data_file}, which is missing; copy that too")
    try:
        with utf8_paths():
            image = _reader(path, _READERS[kind]).Execute()
    except RuntimeError as error:
        raise _unreadable(path, kind, error) from None
    voxels, steps, origin = image_contents(path, image)
    if kind == "MetaImage":
        _check_inflates(path, start)
    elif path.stat().st_size < _GIPL_HEADER_BYTES + voxels.nbytes:
        raise damaged(path, kind, "it has fewer voxels than its header says")
    named, kept = _UNIT.search(start), steps.shape[1]
    unit = (named and millimetres_in(named[1].decode(errors="replace"))) or 1  # ITK passes over it
    has_patient = kind == "MetaImage" and kept > 2
    grid = Grid.from_lps(path, kind, voxels.shape[1:], completed(steps * unit), origin * unit, has_patient)
    is_spaced = kind != "MetaImage" or _SPACING.search(start)
    return voxels, grid.stating(image.GetSpacing()[:kept] if is_spaced else [np.nan] * kept)


def image_contents(path: Path, image: Any) -> tuple[Array, Array, Array]:
    """The voxels of SimpleITK's image, a column for the step along each of its two or three axes, and its origin."""
    import SimpleITK

    size, count, components = image.GetSize(), image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    if sum(length > 1 for length in (*size[3:], components)) > 1 or 0 in size:
        raise VoxcError(f"{path} is {format_shape([*size, components])}; give a 3D file, or one with channels")
    shape, kept = (*size, 1)[:3], min(count, 3)
    voxels = SimpleITK.GetArrayFromImage(image).reshape(-1, *shape[::-1], components)
    steps, origin = np.zeros((3, kept)), np.zeros(3)
    steps[:kept] = (np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing())[:kept, :kept]
    origin[:kept] = image.GetOrigin()[:kept]
    return (voxels[0].T if components > 1 else voxels[..., 0].transpose(0, 3, 2, 1)), steps, origin


def metaimage_data_files(path: Path) -> list[Path]:
    last = _DATA_FILE.search(scan_bytes(path, _HEADER_BYTES) + b"\n")
    if not last or not (words := os.fsdecode(last[1]).split()) or last[1].upper() == b"LOCAL":
        return []
    names = [os.fsdecode(last[1])]
    if words[0] == "LIST":
        names = [os.fsdecode(line.strip()) for line in scan_bytes(path)[last.end() :].splitlines() if line.strip()]
    elif pattern := re.fullmatch(r"(.*?%\S+)((?: +-?\d+){0,3})", names[0]):
        given = pattern[2].split()  # the first number, the last and the step, of which any may be left out
        numbers = [*given, *["1", str(_MOST_FILES), "1"][len(given) :]]
        with contextlib.suppress(ValueError, TypeError):
            names = numbered_files([pattern[1], *numbers], _MOST_FILES)
        return [path.parent / name for name in names if (path.parent / name).exists()]
    return [path.parent / name for name in names]


def spacing_by_itk(path: Path) -> Array:
    """The spacing that ITK finds in a picture, from its dots per inch, or else 1."""
    reader = _reader(path, "")
    try:
        with utf8_paths():
            reader.ReadImageInformation()
    except RuntimeError as error:
        raise _unreadable(path, "ITK", error) from None
    return np.array([*reader.GetSpacing(), 1][:3], float)


def _reader(path: Path, kind: str) -> Any:
    import SimpleITK

    if re.search("[\ud800-\udfff]", str(path)):  # it would end the process
        raise VoxcError(f"the path {path} is not UTF-8, which SimpleITK needs; rename it")
    library: Any = SimpleITK
    reader = library.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    return reader


def _unreadable(path: Path, kind: str, error: RuntimeError) -> VoxcError:
    """ITK's last line has the cause, after the name of a class or a function."""
    cause = re.sub(r"^.*(0x[0-9a-f]+\)|ERROR): *", "", str(error).strip().rpartition("\n")[2])
    return damaged(path, kind, "" if cause.startswith("Reason:") else cause)  # that is errno, which may be stale


def _check_inflates(path: Path, start: bytes) -> None:
    """ITK reads a MetaImage whose compressed voxels are damaged, and returns what it got."""
    last = _DATA_FILE.search(start + b"\n")
    if not last or not re.search(rb"^CompressedData *= *[Tt1]", start[: last.start()], re.MULTILINE):
        return
    is_local = last[1].upper() == b"LOCAL"
    source = path if is_local else path.parent / os.fsdecode(last[1])
    if not source.is_file():  # a list of files, or a pattern
        return
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    with source.open("rb") as file, contextlib.suppress(zlib.error):
        file.seek(last.end() if is_local else 0)
        while not inflater.eof and (chunk := file.read(_HEADER_BYTES)):
            inflater.decompress(chunk)
    if not inflater.eof:
        raise VoxcError(f"{source} is damaged, incomplete or no compressed MetaImage; copy it again")


def write_itk(file: BinaryIO, path: Path, channels: Array, grid: Grid, fields: Mapping[str, str]) -> None:
    import SimpleITK

    library: Any = SimpleITK
    image = library.GetImageFromArray(channels.T if len(channels) > 1 else channels[0].T, isVector=len(channels) > 1)
    axes, origin = grid.to_lps()
    spacing = np.linalg.norm(axes, axis=0)
    try:
        image.SetSpacing(spacing.tolist())
        image.SetDirection((axes / spacing).ravel().tolist())
        image.SetOrigin(origin.tolist())
        for key, value in fields.items():
            image.SetMetaData(key, value)
        with tempfile.TemporaryDirectory(prefix="voxc-") as folder, utf8_paths():  # ITK writes only to a name
            written = Path(folder, "result" + path.suffix.lower())
            library.WriteImage(image, str(written), True, 1)
            library.ReadImage(str(written))  # its writers can miss a full disk
            with written.open("rb") as source:
                shutil.copyfileobj(source, file)
    except RuntimeError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise VoxcError(f"cannot write {path}: {cause}; check the room in {tempfile.gettempdir()}") from None
