"""A picture of three slices of a scan, with its labels drawn over them."""

from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._arrays import Array
from .._formats.grid import Grid
from .._scans.orientation import Turn, turn_to
from .._terminal.console import printable
from .legend import colour

_SIDE = 320  # pixels, for the scan's longest side
_MARGIN, _LINE, _MOST_COLUMNS = 20, 18, 6
_OPACITY = 0.35
_TEXT = (220, 220, 220)
# As radiologists look, with axes that run to the left, the back and the feet: the axis that is cut, and the letters
# at the left and the top.
_VIEWS = ((2, "R", "A"), (1, "R", "S"), (0, "A", "S"))


def write_preview(file: BinaryIO, voxels: Array, labels: Array, grid: Grid | None, names: Mapping[int, str]) -> None:
    """Along each axis, the slice that shows the most of the labels."""
    is_oriented = grid is not None and grid.is_oriented
    turn = turn_to("LPI", grid.spaced_affine) if grid and is_oriented else Turn()
    voxels, labels = turn(voxels), turn(labels)
    sizes = np.multiply(labels.shape, grid.spacing[list(turn.sources)] if grid else 1)
    pixels = np.maximum(np.round(sizes * _SIDE / sizes.max()), 1).astype(int).tolist()
    places = [_best_slice(labels, axis) for axis, _, _ in _VIEWS]
    greys, cuts = (
        [np.moveaxis(array, view[0], 0)[at].T for view, at in zip(_VIEWS, places)] for array in (voxels, labels)
    )
    window = _window(greys)
    panels = [
        _panel(grey, cut, window, [size for other, size in enumerate(pixels) if other != axis])
        for (axis, _, _), grey, cut in zip(_VIEWS, greys, cuts)
    ]

    font = ImageFont.load_default(13)
    shown = sorted({label for cut in cuts for label in np.unique(cut).tolist()} - {0})
    texts = [printable(names.get(label) or f"label {label}")[:48] for label in shown]
    width = max(sum(panel.width + _MARGIN for panel in panels) + _MARGIN, _SIDE)
    height = max(panel.height for panel in panels) + 2 * _MARGIN
    entry = int(max(map(font.getlength, texts), default=0)) + 2 * _LINE
    columns = max(min((width - _MARGIN) // entry, _MOST_COLUMNS), 1)
    picture = Image.new("RGB", (width, height + -(-len(shown) // columns) * _LINE + _MARGIN // 2))
    pen, left = ImageDraw.Draw(picture), _MARGIN
    for panel, (_, side, above) in zip(panels, _VIEWS):
        top = (height - panel.height) // 2
        picture.paste(panel, (left, top))
        if is_oriented:
            pen.text((left - 8, height // 2), side, _TEXT, font, "mm")
            pen.text((left + panel.width // 2, top - 9), above, _TEXT, font, "mm")
        left += panel.width + _MARGIN
    for index, (label, text) in enumerate(zip(shown, texts)):
        x, y = _MARGIN + index % columns * entry, height + index // columns * _LINE
        pen.rectangle((x, y + 2, x + 11, y + 13), tuple(round(255 * part) for part in colour(label)))
        pen.text((x + _LINE, y), text, _TEXT, font)
    picture.save(file, "PNG")


def _best_slice(labels: Array, axis: int) -> int:
    """By the roots of the areas, so that neither one large organ nor a few specks decide. Of equals, the middle one."""
    slices = np.moveaxis(labels, axis, 0)
    thinned = slices[:, :: -(-slices.shape[1] // 128), :: -(-slices.shape[2] // 128)]
    areas = (np.bincount(cut.ravel())[1:] for cut in thinned)
    merits = [(np.sqrt(each).sum(), -abs(2 * index - len(slices))) for index, each in enumerate(areas)]
    return merits.index(max(merits))


def _window(greys: list[Array]) -> tuple[float, float]:
    values = np.concatenate([grey.ravel() for grey in greys]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [0.5, 99.5]) if values.size else (0, 1)
    return low, high if high > low else low + 1


def _panel(grey: Array, labels: Array, window: tuple[float, float], size: list[int]) -> Image.Image:
    low, high = window
    levels = np.nan_to_num((grey.astype(np.float64) - low) / (high - low)).clip(0, 1).astype(np.float32)
    shades = np.asarray(Image.fromarray(levels).resize((size[0], size[1]), Image.Resampling.BILINEAR))
    cut = np.asarray(Image.fromarray(labels.astype(np.int32)).resize((size[0], size[1]), Image.Resampling.NEAREST))
    around = np.pad(cut, 1, "edge")
    neighbours = (around[2:, 1:-1], around[:-2, 1:-1], around[1:-1, 2:], around[1:-1, :-2])
    is_edge = np.any([neighbour != cut for neighbour in neighbours], axis=0)
    opacity = (np.where(is_edge, 1, _OPACITY) * (cut > 0))[..., None]
    colours = np.array([colour(label) for label in range(cut.max() + 1)])[cut]
    return Image.fromarray(np.round(255 * (shades[..., None] * (1 - opacity) + colours * opacity)).astype(np.uint8))
