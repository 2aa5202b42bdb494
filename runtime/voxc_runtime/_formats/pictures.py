"""PNG, BMP and JPEG pictures, by Pillow. Their arrays are (channels, X, Y, 1) here, and X runs along a row."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .grid import Grid
from .reading import damaged, scan_bytes


def read_picture(path: Path, channels: int | None) -> tuple[Array, Grid]:
    """The pixels are those that nnU-Net's reader gives: a palette is applied, and a camera's rotation is not."""
    from PIL import Image

    scan_bytes(path, 64)
    try:
        with Image.open(path, formats=("PNG", "BMP", "JPEG")) as image:
            image.verify()  # PNG's checksums, which decoding passes over
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
    except Image.DecompressionBombError as error:
        raise VoxcError(f"{path} has too many pixels for Pillow ({error}); save it as TIFF") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise damaged(path, "PNG, BMP or JPEG", error) from None
    voxels = np.atleast_3d(pixels.astype(np.uint8) if pixels.dtype == bool else pixels).T[..., np.newaxis]
    grid = Grid.unplaced(path, "picture", voxels.shape[1:]).stating([np.nan] * 2)
    return without_spare_colours(voxels, channels), grid


def without_spare_colours(voxels: Array, channels: int | None) -> Array:
    """Programs save an opaque picture with an alpha, and a grey one as RGB. Only a model that takes fewer minds."""
    if channels is None or voxels.dtype.kind != "u":
        return voxels
    if len(voxels) in (2, 4) and len(voxels) > channels and voxels[-1].min() == np.iinfo(voxels.dtype).max:
        voxels = voxels[:-1]
    return voxels[:1] if len(voxels) == 3 and channels == 1 and (voxels[1:] == voxels[0]).all() else voxels


def write_picture(file: BinaryIO, path: Path, channels: Array) -> None:
    from PIL import Image

    kind = path.suffix[1:].upper()
    if channels.dtype.kind == "f" or (kind == "BMP" and channels.dtype != np.uint8):
        held = "scores" if channels.dtype.kind == "f" else "labels above 255"
        raise VoxcError(f"{path} cannot hold {held}; write a .tif file")
    Image.fromarray(np.ascontiguousarray(channels[0, ..., 0].T)).save(file, kind)
