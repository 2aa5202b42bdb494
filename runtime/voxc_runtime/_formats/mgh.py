"""FreeSurfer's MGH files, and MGZ, which is that compressed. Their arrays are (channels, X, Y, Z) here."""

import contextlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Array
from .grid import LPS, Grid
from .packing import packing
from .reading import damaged, unzipped_bytes

_VERSION, _HAS_PLACE = slice(0, 4), slice(28, 30)  # nibabel hides the second, and makes up a place


def read_mgh(path: Path) -> tuple[Array, Grid]:
    import nibabel

    content = unzipped_bytes(path)
    if int.from_bytes(content[_VERSION]) != 1:
        raise damaged(path, "MGH")
    try:
        image: Any = nibabel.MGHImage.from_bytes(content)
        if np.prod(image.shape, dtype=float) * image.get_data_dtype().itemsize > len(content):
            raise ValueError("it has fewer voxels than its header says")
        voxels = np.asarray(image.dataobj).reshape(*image.shape[:3], -1)
    except MemoryError:
        raise
    except Exception as error:  # nibabel has several classes of its own, and passes on NumPy's
        raise damaged(path, "MGH", error) from None
    voxels, shape = np.moveaxis(voxels, -1, 0).astype(voxels.dtype.newbyteorder("="), copy=False), voxels.shape[:3]
    if int.from_bytes(content[_HAS_PLACE], signed=True) <= 0:
        return voxels, Grid.unplaced(path, "MGH", shape).stating([np.nan] * 3)
    return voxels, mgh_grid(path, image)


def mgh_grid(path: Path, image: Any) -> Grid:
    matrix = LPS * image.affine[:3]
    lengths = np.linalg.norm(matrix[:, :3], axis=0)
    axes = matrix[:, :3] / np.where(lengths, lengths, 1) * image.header["delta"]  # the affine has rounded them
    return Grid.from_lps(path, "MGH", image.shape[:3], axes, matrix[:, 3])


def write_mgh(file: BinaryIO, path: Path, channels: Array, grid: Grid, threads: int) -> None:
    import nibabel

    affine = np.eye(4)
    affine[:3] = LPS * np.column_stack(grid.to_lps())
    stored = np.float32 if channels.dtype.kind == "f" else np.uint8 if channels.dtype == np.uint8 else np.int32
    kind: Any = nibabel.MGHImage
    image = kind((np.moveaxis(channels, 0, -1) if len(channels) > 1 else channels[0]).astype(stored), affine)
    content, is_packed = image.to_bytes(), path.suffix.lower() == ".mgz"
    with packing(file, len(content), threads) if is_packed else contextlib.nullcontext(file) as stream:
        stream.write(content)
