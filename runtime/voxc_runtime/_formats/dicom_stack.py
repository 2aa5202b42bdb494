"""Lays a series' slices on an even grid, or says why they lie on none."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .dicom_files import Frame

SAME_PLACE = 1e-3  # mm
_UNEVEN = 0.02  # of the spacing: how far any slice may lie from its place on the grid
_MOST_ROUNDING = 0.24  # of the spacing; where a slice is missing, another lies at least a quarter from its place
_SAME_GAP = 0.2  # mm, between positions that are rounded to a tenth
_MOST_THINNER = 25  # times the thickest slices; past that, the even grid would be far larger than the series


class Stacking(NamedTuple):
    step: Array  # from one slice of the grid to the next
    places: Array | None  # of the grid's slices among the series', where they are not the same


def stacking(source: Path, slices: Sequence[Frame], normal: Array) -> Stacking:
    """The slices are in order along their normal. The grid starts at the first, and ends at the last."""
    offsets = np.array([each.position for each in slices]) - slices[0].position
    heights, count = offsets @ normal, len(slices) - 1
    length = float(np.linalg.norm(offsets[-1])) / count
    rounding = next((size for size in (0.1, 0.01) if _are_multiples(offsets / size, 0.01)), SAME_PLACE)
    slack = max(_UNEVEN * length, min(rounding * np.sqrt(3), _MOST_ROUNDING * length))
    direction = offsets[-1] / np.linalg.norm(offsets[-1])
    along = heights / (direction @ normal)
    aside = np.linalg.norm(offsets - np.outer(along, direction), axis=1)
    if aside.max() > slack:
        raise _uneven(source, f"{slices[int(aside.argmax())].name} lies {aside.max():.3g} mm to one side")
    stray = np.abs(along - length * np.arange(len(slices))).max()
    is_rounded = max(stray, aside.max()) > 2 * SAME_PLACE
    if np.linalg.norm(np.cross(offsets[-1], normal)) < (slack if is_rounded else _UNEVEN * length):
        direction, along = normal, heights
    if stray <= slack:
        error = rounding * np.abs(direction).sum() if is_rounded else 0
        return Stacking(direction * _scanners_step(along, error), None)
    count = round(heights[-1] / _thinnest_gap(source, slices, np.diff(heights)))
    places = np.interp(np.linspace(0, along[-1], count + 1), along, np.arange(len(slices)))
    return Stacking(direction * along[-1] / count, places.round(6))


def interpolated(planes: Sequence[Array], places: Array) -> Array:
    """As (channels, places, rows, columns). Each place is linear between the two planes around it."""
    channels, *size = planes[0].shape
    volume = np.empty((channels, len(places), *size), np.float32)
    for index, place in enumerate(places):
        low, high = (planes[int(each)].astype(np.float64) for each in (np.floor(place), np.ceil(place)))
        volume[:, index] = low + (high - low) * (place % 1)
    return volume


def _scanners_step(along: Array, error: float) -> float:
    """The shortest decimal that rounded positions allow: 3.000001 mm is past nnU-Net's threshold where 3 is not."""
    indices, step = np.arange(len(along)), float(along[-1]) / (len(along) - 1)
    fitted = float(np.polyfit(indices, along, 1)[0]) if error else step
    for rounded in (round(fitted, digits) for digits in (range(5) if error else [3])):
        if rounded and np.ptp(along - rounded * indices) < error + 2 * SAME_PLACE:
            return rounded
    return step


def _thinnest_gap(source: Path, slices: Sequence[Frame], gaps: Array) -> float:
    """A series may change its spacing from one run of slices to the next. Any other gap is refused."""
    if (skip := _skip_in_numbers(slices)) is not None:
        raise _why_uneven(source, slices, gaps, skip)
    runs = _runs(gaps)
    thicknesses = np.array([each.number("SliceThickness") for each in slices])
    for index, run in enumerate(runs):
        beside = runs[max(index - 1, 0) : index] + runs[index + 1 : index + 2]
        if not (_is_joint if len(run) == 1 else _is_spacing)(run, beside, gaps, thicknesses):
            raise _why_uneven(source, slices, gaps, run.start)
    thinnest = min(float(gaps[run].mean()) for run in [run for run in runs if len(run) > 1] or runs)
    if gaps.max() > _MOST_THINNER * thinnest:
        raise _why_uneven(source, slices, gaps, int(gaps.argmax()))
    return thinnest


def _runs(gaps: Array) -> list[range]:
    starts = [0]
    for index, gap in enumerate(gaps):
        if not _is_same_gap(gap, gaps[starts[-1]]):
            starts.append(index)
    return [range(*ends) for ends in itertools.pairwise([*starts, len(gaps)])]


def _is_same_gap(first: float, second: float) -> bool:
    least = min(first, second)
    return abs(first - second) <= max(_UNEVEN * least, min(_SAME_GAP, least / 2.9))


def _is_joint(run: range, beside: Sequence[range], gaps: Array, thicknesses: Array) -> bool:
    """Whether a gap that is unlike those beside it is where the spacing or the thickness changes."""
    gap, (before, after) = gaps[run.start], thicknesses[run.start : run.start + 2]
    steps = [gaps[other].mean() for other in beside if len(other) > 1]
    if np.ptp(thicknesses) > SAME_PLACE:
        if abs(before - after) > SAME_PLACE:
            return bool(gap <= max(before, after, *steps) + _SAME_GAP)
        return _is_same_gap(gap, before) and not any(_is_same_gap(gap, 2 * step) for step in steps)
    return len(steps) == 2 and not _is_same_gap(*steps) and gap < max(steps)


def _is_spacing(run: range, beside: Sequence[range], gaps: Array, thicknesses: Array) -> bool:
    """Whether a run of equal gaps is as the scanner made it, and not what is left after every second slice is lost."""
    steps, step = [gaps[other].mean() for other in beside], gaps[run].mean()
    if np.ptp(thicknesses[max(run.start - 1, 0) : run.stop + 2]) > SAME_PLACE:
        return True
    if not any(step > 1.5 * other and _are_multiples(step / other, 0.1) for other in steps):
        return True
    # The positions cannot tell. A loss is the likelier amid finer slices, or in a short run of the same thickness.
    is_amid_equals = len(steps) == 2 and _is_same_gap(*steps)
    return not is_amid_equals and (len(run) > 2 or bool(np.isnan(thicknesses).all()))


def _skip_in_numbers(slices: Sequence[Frame]) -> int | None:
    """The first gap at which the slices' own numbers skip a few, if they are in the order of the positions."""
    keyword = "InStackPositionNumber" if slices[0].values["InStackPositionNumber"] else "InstanceNumber"
    jumps = np.diff([each.number(keyword) for each in slices])
    jumps *= np.sign(jumps[0])
    skips = np.flatnonzero((jumps > jumps.min()) & (jumps < len(slices)))  # a new part may start at 101
    return int(skips[0]) if jumps.min() > 0 and skips.size else None


def _are_multiples(ratios: Array | float, within: float) -> bool:
    return bool(np.abs(ratios - np.round(ratios)).max() < within)


def _why_uneven(source: Path, slices: Sequence[Frame], gaps: Array, odd: int) -> VoxcError:
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    if _is_same_gap(gaps[odd], usual) or gaps[odd] < usual:
        usual, odd = gaps.min(), odd if gaps[odd] > 1.5 * gaps.min() else int(gaps.argmax())
    steps = gaps / usual
    where = f"{slices[odd].name} and {slices[odd + 1].name} are {gaps[odd]:.4g} mm apart"
    has_one_thickness = len({each.text("SliceThickness") for each in slices}) == 1
    if has_one_thickness and _are_multiples(steps, 0.35) and steps.round().min() == 1 and steps.max() > 1.7:
        missing = int(steps.round().sum()) - len(gaps)
        return VoxcError(
            f"{missing} slice(s) are missing from {source}: {where}, not {usual:.4g}; copy the whole series again"
        )
    return _uneven(source, where)


def _uneven(source: Path, where: str) -> VoxcError:
    return VoxcError(
        f"the slices of {source} are unevenly spaced: {where}; if some are missing, copy the whole series again, "
        "and otherwise resample it onto an even grid"
    )
