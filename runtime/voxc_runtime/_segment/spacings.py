"""The spacing of a scan: in millimetres for its report, and in the numbers that a model was trained on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, VoxcError
from .._formats.grid import Grid
from .._formats.itk import spacing_by_itk
from .._formats.units import millimetres_in
from .._formats.volumes import format_of
from .._scans.recipe import Recipe

_MISSING_AXIS = 999  # nnU-Net's readers make the axis that a 2D file lacks this many times as coarse as any other
_SMALL_UNITS = (1e-3, 1e-6)  # microns and nanometres, in millimetres
_MOST_RESAMPLING = 5  # times, on average over the axes; a scan that is further from the plans is in another unit


class GivenSpacing(NamedTuple):
    numbers: tuple[float, ...]
    unit: float  # in millimetres

    def applied_to(self, grid: Grid) -> Grid:
        if len(self.numbers) == 2 and grid.shape[2] > 1:
            raise ArgumentError(f"{grid.path} has three axes, and spacing has two numbers; give one for each axis")
        return grid.respaced(self.numbers, self.unit)


def checked_spacing(spacing: object) -> GivenSpacing:
    """Two or three numbers, as in "0.8,0.8,2.5", or with a unit, as in "0.5x0.5x2um"."""
    text = spacing if isinstance(spacing, str) else " ".join(map(str, np.ravel(np.array(spacing, object))))
    number = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
    found = re.fullmatch(rf"[\s(\[]*({number}(?:[\s,x×]+{number}){{1,2}})[\s)\]]*([^\W\d]*)\s*", text, re.IGNORECASE)
    numbers = tuple(map(float, re.findall(number, found[1], re.IGNORECASE))) if found else ()
    unit = millimetres_in(found[2] or "mm") if found else None
    if not unit or not all(1e-12 < each < 1e12 for each in numbers):
        raise ArgumentError(
            f"spacing must be a positive length for each axis, as in 0.8,0.8,2.5 or 0.5,0.5,2um, not {spacing!r}"
        )
    return GivenSpacing(numbers, unit)


def no_spacing(grid: Grid, need: str) -> VoxcError:
    has_plane = all(grid.is_spaced[:2])
    cause = grid.doubt or ("gives its slices no thickness" if has_plane else "gives no spacing")
    sidecar = ", or in nnU-Net's CASE.json beside it" * (grid.format == "TIFF")
    return VoxcError(f"{grid.path} {cause}, and {need}; give it with --spacing X,Y,Z in millimetres{sidecar}")


def affine_for(recipe: Recipe, grid: Grid) -> Array:
    """The scan's affine, with steps as long as the model's own reader would have found them."""
    affine = grid.spaced_affine
    if recipe.spacing:
        affine[:3, :3] *= _spacing_for(recipe, recipe.spacing, grid) / grid.spacing
    return affine


def _spacing_for(recipe: Recipe, planned: Sequence[float], grid: Grid) -> Array:
    trained_on = format_of(recipe.file_ending or "")
    is_nnunet, by_itk = recipe.convention == "nnunet", (recipe.reader or "").startswith("SimpleITK")
    if (trained_on == "picture" and not by_itk) or recipe.reader == "NaturalImage2DIO":
        return np.array([1.0, 1, _MISSING_AXIS])
    if is_nnunet and grid.is_flat and len(planned) == 3 and not grid.is_respaced:
        raise VoxcError(f"{grid.path} is a 2D file, and the model takes volumes; give a 3D scan, or a 2D model")
    millimetres = np.where(grid.is_spaced, grid.spacing, np.nan)
    numbers = np.array(grid.numbers)
    if by_itk and grid.format == trained_on in ("TIFF", "picture") and not grid.is_respaced:
        numbers = spacing_by_itk(grid.path)
    elif grid.format == trained_on == "TIFF" and set(planned) == {1} and (grid.is_respaced or np.isnan(numbers).all()):
        numbers = np.ones(3)  # which is what Tiff3DIO gave for training files with no JSON
    # SimpleITK turns a NIfTI file's unit to millimetres. Otherwise the plans are in the training files' unit.
    choices = [millimetres]
    if trained_on and not (by_itk and trained_on == "NIfTI"):
        choices = [numbers, millimetres] if grid.format == trained_on or grid.is_respaced else [millimetres, numbers]
        choices += [millimetres / unit for unit in _SMALL_UNITS]
    is_needed = [len(planned) == 3 or size > 1 for size in grid.shape]
    choices = [np.nan_to_num(each, nan=1) for each in choices if np.isfinite(each[is_needed]).all()]
    if not choices:
        raise no_spacing(grid, "the model's recipe resamples it")
    spacing = next((each for each in choices if _is_near(each, planned, grid)), choices[0])
    if is_nnunet and len(planned) == 2 and grid.is_flat:
        spacing[2] = _MISSING_AXIS * spacing[:2].max()
    return spacing


def _is_near(spacing: Array, planned: Sequence[float], grid: Grid) -> bool:
    """Plans for a 2D model have the two finest axes."""
    compared = spacing[:2] if grid.shape[2] == 1 else np.sort(spacing)[: len(planned)]
    return bool(abs(np.log(compared).mean() - np.log(planned).mean()) <= np.log(_MOST_RESAMPLING))
