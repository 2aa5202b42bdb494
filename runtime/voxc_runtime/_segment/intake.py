"""Reads one scan, and checks that it has what the model and the options need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._arrays import Array, Spec
from .._errors import VoxcError
from .._formats.grid import Grid
from .._formats.volumes import read_volume
from .._scans.recipe import Recipe
from .options import Options


@dataclass(frozen=True)
class Reading:
    """A scan as the model is to see it. An array has neither a grid nor an affine."""

    voxels: Array
    grid: Grid | None  # for the result, the report and the preview
    affine: Array | None  # for the predictor, or the slider


class Intake:
    """Checks its options once, for any number of scans. `measures` says that the labels' volumes are wanted."""

    def __init__(self, port: Spec, recipe: Recipe | None, options: Options, measures: bool) -> None:
        self._port, self._recipe, self._options, self._measures = port, recipe, options, measures

    def read(self, sources: Sequence[Path], warn: Callable[[str], None]) -> Reading:
        voxels, grid = read_volume(sources, self._port.name, warn)
        if not grid:
            if self._measures:
                raise VoxcError(
                    "an array has no spacing, so its labels have no volume; give a scan, or ask for no report"
                )
            return Reading(voxels, None, None)
        self._check_channels(len(voxels))
        self._check_placed(grid, warn)
        return Reading(voxels, grid, grid.spaced_affine if self._recipe else grid.affine)

    def _check_channels(self, found: int) -> None:
        wanted = self._port.shape[1]
        if found != wanted:
            names = [each.name for each in self._recipe.channels if each.name] if self._recipe else []
            listed = f" ({', '.join(names)})" if len(names) == wanted else ""
            more = "give a 4D file with that many, or repeat -i with a file for each"
            fewer = "give only those; in a folder, CASE_0000, CASE_0001 and so on are the channels of one scan"
            raise VoxcError(
                f"the scan has {found} channel(s), and the module takes {wanted}{listed}; "
                f"{more if found < wanted else fewer}"
            )

    def _check_placed(self, grid: Grid, warn: Callable[[str], None]) -> None:
        recipe, orient = self._recipe, self._options.orient
        turner = "--orient" if orient else "the recipe" if recipe and recipe.orientation else ""
        if turner and not grid.is_oriented:
            cause = (
                "no sform, and no qform whose quaternion is a rotation" if grid.exact is None else "no patient's axes"
            )
            remedy = "mend it, or leave --orient out" if orient else "the model needs that, so mend it"
            raise VoxcError(f"{grid.path} does not say how it lies (it has {cause}); {remedy}")
        if turner and grid.has_two_orientations:
            warn(f"the qform and the sform of {grid.path} point its axes differently; {turner} takes the sform")
        if (self._measures or (recipe and recipe.spacing)) and grid.has_two_spacings:
            warn(f"the pixdim and the sform of {grid.path} give different spacings; pixdim is taken, as by nnU-Net")
