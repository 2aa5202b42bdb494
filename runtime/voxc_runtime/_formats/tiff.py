"""TIFF stacks and pictures, by tifffile. Their arrays are (channels, X, Y, Z) here, and X runs along a row."""

import contextlib
import io
import json
import logging
import math
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .grid import Grid
from .pictures import without_spare_colours
from .reading import damaged, scan_bytes
from .units import millimetres_in


def spacing_file(path: Path) -> Path | None:
    """nnU-Net keeps the spacing of CASE_0000.tif in CASE.json."""
    names = (re.sub(r"_\d{4}$", "", path.stem), path.stem)
    return next(filter(Path.is_file, (path.with_name(f"{name}.json") for name in names)), None)


def read_tiff(path: Path, channels: int | None) -> tuple[Array, Grid]:
    import tifffile

    scan_bytes(path, 64)
    with _parsing(path), tifffile.TiffFile(path) as file:
        pixels, axes = _pixels(path, file)
        calibrated = _calibration(file)
    if not pixels.size:
        raise damaged(path, "TIFF", "it has no pixels")
    # Writers that are not told call a stack's slices colours or channels, and nnU-Net's readers go by the shape alone.
    if axes[1:] == "YX" and (channels == 1 or (channels == len(pixels) and axes != "ZYX")):
        axes = "ZYX" if channels == 1 else "SYX"
    voxels, is_stack = _as_volume(path, pixels, axes)
    count = 3 if is_stack else 2
    numbers, calibrated = _nnunets_spacing(path)[:count], calibrated[:count]
    ratios = calibrated / numbers
    # The JSON names no unit. The file's own calibration does, and counts unless it tells of another shape of voxel.
    spacing = calibrated if np.isnan(numbers).all() or np.allclose(ratios, ratios[0], 1e-3, 0) else numbers
    grid = Grid.unplaced(path, "TIFF", voxels.shape[1:], spacing).stating(numbers, np.isfinite(spacing).tolist())
    return (without_spare_colours(voxels, channels) if "S" in axes else voxels), grid


def write_tiff(file: BinaryIO, channels: Array, grid: Grid) -> None:
    """As ImageJ writes it, which has the spacing, in microns, within the file."""
    import tifffile

    across, down, between = (grid.spacing * 1000).tolist()
    metadata: dict[str, Any] = {"axes": "ZCYX"}
    metadata |= {"unit": "um"} if all(grid.is_spaced[:2]) else {}
    metadata |= {"spacing": between} if all(grid.is_spaced) else {}
    resolution = (1 / across, 1 / down) if "unit" in metadata else None
    pixels = channels.transpose(3, 0, 2, 1)
    content = io.BytesIO()  # tifffile wants a file to have a name
    tifffile.imwrite(content, pixels, imagej=True, compression="zlib", resolution=resolution, metadata=metadata)
    file.write(content.getbuffer())


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    """tifffile only logs that a file ends early, and returns the pages that it found."""
    thread, errors = threading.get_ident(), []

    def is_shown(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR and "TiffTag" not in record.getMessage():
            errors.append(re.sub(r"^<.*?> ", "", record.getMessage()))
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(is_shown)
    try:
        yield
    except (VoxcError, MemoryError):
        raise
    except Exception as error:  # tifffile passes on whatever struct, NumPy and the decoders raise
        errors.append(str(error))
    finally:
        logger.removeFilter(is_shown)
    if errors:
        raise damaged(path, "TIFF", errors[0])


def _pixels(path: Path, file: Any) -> tuple[Array, str]:
    """With a letter for each axis. A stack that was written page by page is a series for each page."""
    first, *others = [series for series in file.series if not series.keyframe.is_reduced] or file.series
    if not others:
        return first.asarray(), first.axes
    if any(series.shape != first.shape for series in others) or set(first.axes) - set("YXS"):
        raise VoxcError(f"{path} holds {1 + len(others)} separate images; save the one to label in a file of its own")
    return np.stack([series.asarray() for series in (first, *others)]), f"Z{first.axes}"


def _as_volume(path: Path, pixels: Array, axes: str) -> tuple[Array, bool]:
    """The voxels, and whether the file has a third axis. Of two that it does not name, the first is the channels."""
    others = [axis for axis, letter in enumerate(axes) if letter not in "YX"]
    depths = [axis for axis in others if axes[axis] == "Z"] or [axis for axis in others if axes[axis] not in "CS"][-1:]
    colours = [axis for axis in others if axis not in depths]
    if sum(pixels.shape[axis] > 1 for axis in colours) > 1 or len(others) != len(axes) - 2:
        raise VoxcError(f"{path} is {format_shape(pixels.shape)} ({axes}); give a 3D file, or one with channels")
    order = [axes.index("X"), axes.index("Y"), *depths]
    shape = (*(pixels.shape[axis] for axis in order), 1)[:3]
    voxels = pixels.transpose(*colours, *order).reshape(-1, *shape)
    return voxels.astype(np.uint8) if voxels.dtype == bool else voxels, bool(depths)


def _calibration(file: Any) -> Array:
    """The spacing that OME or ImageJ recorded, in millimetres, or NaN. TIFF's own resolution is a printer's."""
    sizes = [(math.nan, "")] * 3
    with contextlib.suppress(ValueError, KeyError, ZeroDivisionError, ElementTree.ParseError):
        if file.is_ome and (pixels := ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")) is not None:
            keys = [f"PhysicalSize{axis}" for axis in "XYZ"]
            sizes = [(float(pixels.get(key, "nan")), pixels.get(f"{key}Unit", "um")) for key in keys]
        elif imagej := file.imagej_metadata:
            counts = [file.pages.first.tags[f"{axis}Resolution"].value for axis in "XY"]
            steps = [*(length / count for count, length in counts), float(imagej.get("spacing", "nan"))]
            sizes = [(step, imagej.get(f"{axis}unit", imagej["unit"])) for step, axis in zip(steps, "xyz")]
    return np.array([step * (millimetres_in(str(unit)) or np.nan) if step > 0 else np.nan for step, unit in sizes])


def _nnunets_spacing(path: Path) -> Array:
    """Along X, Y and Z, or NaN. The JSON has them in the other order."""
    if not (sidecar := spacing_file(path)):
        return np.full(3, np.nan)
    try:
        entries = json.loads(scan_bytes(sidecar))
        if not isinstance(entries, dict) or "spacing" not in entries:  # it is some other program's
            return np.full(3, np.nan)
        spacing = np.array(entries["spacing"], float)
        if spacing.shape not in ((2,), (3,)) or not (np.isfinite(spacing) & (spacing > 0)).all():
            raise ValueError(f"it has {entries['spacing']}")
    except (ValueError, TypeError) as error:
        raise VoxcError(
            f'{sidecar} does not give the spacing of {path.name} ({error}); write it as {{"spacing": [Z, Y, X]}}'
        ) from None
    return np.append(spacing[::-1], np.nan)[:3]
