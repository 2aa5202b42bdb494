"""Reads one scan as the model's own reader would, and refuses one that leaves open what the labels depend on."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import Array, Spec
from .._errors import ArgumentError, VoxcError
from .._formats.grid import Grid
from .._formats.volumes import format_of, is_one_volume, read_volume
from .._scans.modalities import MODALITIES, modality_named
from .._scans.orientation import turn_to
from .._scans.recipe import Recipe
from .options import Options
from .spacings import affine_for, checked_spacing, no_spacing

_PICTURES = ("TIFF", "picture")
_ANY_MODALITY = ("", "OT", "SC")  # "other" and "secondary capture", as converters write
# Programs that print the letters of a training file.
_BY_NIBABEL = "import nibabel as n; print(*n.aff2axcodes(n.load('{}').affine), sep='')"
_BY_ITK = (
    "import SimpleITK as s; "
    "print(s.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(s.ReadImage('{}').GetDirection()))"
)


@dataclass(frozen=True)
class Reading:
    """A scan as the model is to see it. An array has neither a grid nor an affine, unless it is given a spacing."""

    voxels: Array
    grid: Grid | None  # for the result, the report and the preview
    affine: Array | None  # for the predictor, or the slider


class Intake:
    """Checks its options once, for any number of scans. `measures` says that the labels' volumes are wanted."""

    def __init__(self, port: Spec, recipe: Recipe | None, options: Options, measures: bool) -> None:
        self._name, self._channels = port.name, port.shape[1]
        self._recipe, self._orient, self._measures = recipe, options.orient, measures
        self._spacing = None if options.spacing is None else checked_spacing(options.spacing)
        self._modalities = None if options.modality is None else _checked_modalities(options.modality, self._channels)

    def read(self, sources: Sequence[Path], warn: Callable[[str], None], threads: int = 1) -> Reading:
        voxels, grid = read_volume(sources, self._name, warn, self._channels, threads)
        if not grid and self._spacing and is_one_volume(voxels):
            voxels = voxels.reshape(-1, *voxels.shape[-3:])
            grid = Grid.unplaced(sources[0], "array", voxels.shape[1:]).stating([np.nan] * 3)
        return self.take(voxels, grid, warn)

    def take(self, voxels: Array, grid: Grid | None, warn: Callable[[str], None]) -> Reading:
        recipe = self._recipe
        if not grid:
            if self._measures or (recipe and recipe.spacing and not recipe.orientation):
                need = "its labels have no volume" if self._measures else "the model's recipe cannot resample it"
                raise VoxcError(
                    f"a bare array has no spacing, so {need}; give a scan, or one volume and --spacing X,Y,Z"
                )
            return Reading(voxels, None, None)
        self._check_channels(len(voxels))
        self.check(grid, warn)
        grid = self._spaced(grid, warn)
        return Reading(
            voxels, grid, affine_for(recipe, grid) if recipe else None if grid.format == "array" else grid.affine
        )

    def check(self, grid: Grid, warn: Callable[[str], None]) -> None:
        """Refuses a scan whose modality or orientation does not suit the recipe."""
        self._check_modalities(grid)
        self._check_orientation(grid, warn)

    def _check_channels(self, found: int) -> None:
        if found != self._channels:
            names = [each.name for each in self._recipe.channels if each.name] if self._recipe else []
            listed = f" ({', '.join(names)})" if len(names) == self._channels else ""
            more = "give a 4D file with that many, or repeat -i with a file for each"
            fewer = "give only those; in a folder, CASE_0000, CASE_0001 and so on are the channels of one scan"
            raise VoxcError(
                f"the scan has {found} channel(s), and the module takes {self._channels}{listed}; "
                f"{more if found < self._channels else fewer}"
            )

    def _check_modalities(self, grid: Grid) -> None:
        wanted = [self._recipe.modality(channel) if self._recipe else None for channel in range(self._channels)]
        for channel, stated in enumerate(grid.modalities):
            found = self._modalities[channel] if self._modalities and stated else stated
            if wanted[channel] and found not in (*_ANY_MODALITY, wanted[channel]):
                scan, order = (
                    (f"channel {channel} of ", "check the order of the channels, or ") if wanted[1:] else ("", "")
                )
                raise VoxcError(
                    f"{scan}{grid.path} {'is given as' if self._modalities else 'says that it is'} {found}, and the "
                    f"model takes {wanted[channel]}; {order}to label it all the same, give --modality "
                    + ",".join(each or "OT" for each in wanted)
                )

    def _check_orientation(self, grid: Grid, warn: Callable[[str], None]) -> None:
        recipe = self._recipe
        turner = "--orient" if self._orient else "the recipe" if recipe and recipe.orientation else ""
        if not turner:
            if recipe:
                _check_stored_order(recipe, grid)
        elif not grid.is_oriented:
            is_nifti = grid.format == "NIfTI"
            cause = "no sform, and no qform whose quaternion is a rotation" if is_nifti else "no patient's axes"
            remedy = "mend it, or leave --orient out" if self._orient else "the model needs that, so mend it"
            raise VoxcError(f"{grid.path} does not say how it lies (it has {cause}); {remedy}")
        elif grid.has_two_orientations:
            problem = f"the qform and the sform of {grid.path} point its axes differently"
            if grid.has_two_spacings:  # then nibabel takes the sform, and ITK and MONAI may take the qform
                raise VoxcError(f"{problem}, and give different spacings; clear the code of the wrong one")
            warn(f"{problem}; {turner} takes the sform, as nnU-Net and MONAI do")

    def _spaced(self, grid: Grid, warn: Callable[[str], None]) -> Grid:
        if self._spacing:
            given = self._spacing.applied_to(grid)
            if not np.allclose(given.spacing[list(grid.is_spaced)], grid.spacing[list(grid.is_spaced)], 1e-3, 0):
                warn(f"--spacing replaces the {_sizes(grid.spacing)} mm that {grid.path} gives")
            grid = given
        if self._measures:
            check_measurable(grid)
        if grid.has_two_spacings and (self._measures or (self._recipe and self._recipe.spacing)):
            warn(f"{_two_spacings(grid)}; pixdim is taken, as by nnU-Net and MONAI")
        return grid


def check_measurable(grid: Grid) -> None:
    if not all(grid.is_spaced):
        raise no_spacing(grid, "a report needs that for its volumes")
    if grid.has_two_spacings and not grid.is_registered:
        both = f"{_sizes(grid.spacing)} and {_sizes(np.linalg.norm(grid.to_lps()[0], axis=0))} mm"
        raise VoxcError(
            f"{_two_spacings(grid)} ({both}), so its volumes are open; give the right one as --spacing X,Y,Z"
        )


def _two_spacings(grid: Grid) -> str:
    return f"the pixdim and the sform of {grid.path} give different spacings"


def _checked_modalities(modality: object, channels: int) -> list[str]:
    words = re.findall(r"[^\s,]+", modality) if isinstance(modality, str) else []
    codes = ["OT" if word.upper() == "OT" else modality_named(word) or "" for word in words]
    if len(codes) not in (1, channels) or not all(codes):
        raise ArgumentError(
            f"modality must be one of {', '.join(MODALITIES)} or OT, or a list with one for each channel, "
            f"not {modality!r}"
        )
    return codes * (channels // len(codes))


def _check_stored_order(recipe: Recipe, grid: Grid) -> None:
    """Refuses a scan whose order of voxels cannot be that of the training files, if the model minds."""
    ending = recipe.file_ending or ".nii.gz"
    trained_on = format_of(ending)
    if trained_on in (grid.format, *_PICTURES):
        return
    if grid.format in _PICTURES and recipe.needs_orientation:
        raise VoxcError(
            f"{grid.path} does not say how it lies, and the model minds which way its axes point; convert it to "
            "NIfTI, with the axes as in the training files"
        )
    if grid.format == "DICOM" and recipe.needs_orientation_for(grid.affine):
        cause = "DICOM stores no order of the axes"
    elif grid.format == "SimpleITK" and recipe.needs_orientation_for(grid.affine):
        cause = "an image that SimpleITK did not read from such a file may have DICOM's order of the axes"
    elif grid.format == "MGH" and recipe.needs_orientation and turn_to("RAS", grid.affine).sources != (0, 1, 2):
        cause = "FreeSurfer has its own order of the axes"
    else:
        return
    program = (_BY_NIBABEL if trained_on in ("NIfTI", "MGH") else _BY_ITK).format(f"TRAINING_FILE{ending}")
    raise VoxcError(
        f"the model needs {grid.path} to lie as its training files did, and {cause}; find their letters with "
        f'`python -c "{program}"`, and give them as --orient to this command, or once to `voxc compile`'
    )


def _sizes(spacing: Array) -> str:
    return " x ".join(f"{size:g}" for size in spacing)
