"""NRRD and MetaImage files, through SimpleITK. Their arrays are (channels, X, Y, Z) here."""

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
from .grid import Grid
from .nifti import scan_bytes

_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_HEADER_BYTES = 1 << 16
_MILLIMETRES = {"": 1, "mm": 1, "m": 1e3, "cm": 10, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "micron": 1e-3, "nm": 1e-6}


def is_itk(path: Path) -> bool:
    return path.suffix.lower() in (".nrrd", ".mha")


def is_itk_input(path: Path) -> bool:
    """A header with its voxels in another file is read, but never written."""
    return path.suffix.lower() in _READERS


def itk_reader(path: Path, kind: str) -> Any:
    import SimpleITK

    if re.search("[\ud800-\udfff]", str(path)):  # it would end the process
        raise VoxcError(f"the path {path} is not UTF-8, which SimpleITK needs; rename it")
    library: Any = SimpleITK
    reader = library.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    return reader


def unreadable(path: Path, kind: str, error: RuntimeError) -> VoxcError:
    """ITK's last line has the cause, after the name of a class or a function."""
    cause = re.sub(r"^.*(0x[0-9a-f]+\)|\[nrrd\] \w+|ERROR): *", "", str(error).strip().rpartition("\n")[2])
    detail = "" if cause.startswith("Reason:") else f" ({cause})"  # that is errno, which may be stale
    return VoxcError(f"{path} is damaged, incomplete or no {kind} file{detail}; copy or convert it again")


def read_itk(path: Path) -> tuple[Array, Grid]:
    import SimpleITK

    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    start = scan_bytes(path, _HEADER_BYTES)
    try:
        with utf8_paths():
            image = itk_reader(path, _READERS[path.suffix.lower()]).Execute()
    except RuntimeError as error:
        raise unreadable(path, "NRRD" if is_nrrd else "MetaImage", error) from None
    if not is_nrrd:
        _check_inflates(path, start)
    size, count, components = image.GetSize(), image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    if sum(length > 1 for length in (*size[3:], components)) > 1:
        raise VoxcError(f"{path} is {format_shape([*size, components])}; give a 3D file, or one with channels")
    shape, kept = (*size, 1)[:3], min(count, 3)
    steps = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
    axes, origin = np.eye(3), np.zeros(3)
    axes[:kept, :kept], origin[:kept] = steps[:kept, :kept], image.GetOrigin()[:kept]
    unit, is_oriented = _nrrd_space(path, start) if is_nrrd else (1, True)
    grid = Grid.from_lps(path, shape, axes * unit, origin * unit, is_oriented and count > 2)
    voxels = SimpleITK.GetArrayFromImage(image).reshape(-1, *shape[::-1], components)
    return (voxels[0].T if components > 1 else voxels[..., 0].transpose(0, 3, 2, 1)), grid


def _check_inflates(path: Path, start: bytes) -> None:
    """ITK reads a MetaImage whose compressed voxels are damaged, and returns what it got."""
    last = re.search(rb"^ElementDataFile *= *(.*?)\s*?\n", start + b"\n", re.MULTILINE)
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


def _nrrd_space(path: Path, start: bytes) -> tuple[float, bool]:
    """The unit, and whether the axes are a patient's. ITK takes any file for millimetres in a patient."""
    header = re.sub(rb"\r\n?", b"\n", start).partition(b"\n\n")[0].decode(errors="replace").lower()
    fields = dict(re.findall(r"^([a-z ]+): (.*?)\s*$", header, re.MULTILINE))
    units = {unit.removesuffix("s") for unit in re.findall(r'"(.*?)"', fields.get("space units", ""))[:3]} or {""}
    if len(units) > 1 or not units <= set(_MILLIMETRES):
        raise VoxcError(f"{path} has the space units {fields['space units']}; convert it to millimetres")
    is_anatomical = re.fullmatch(r"(left|right)[- ]?\w+[- ]?superior.*|ras|las|lps", fields.get("space", ""))
    return _MILLIMETRES[units.pop()], bool(is_anatomical) and "space directions" in fields


def write_itk(file: BinaryIO, path: Path, array: Array, grid: Grid, fields: Mapping[str, str]) -> None:
    """`array` is a volume, after any channels."""
    import SimpleITK

    library: Any = SimpleITK
    channels = array.reshape(-1, *array.shape[-3:])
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
