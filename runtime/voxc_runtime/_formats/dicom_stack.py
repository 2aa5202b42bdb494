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
    runs = _runs(gaps)
    steps = [float(gaps[run].mean()) for run in runs]
    thicknesses = np.array([each.number("SliceThickness") for each in slices])
    numbered = _numbers_skipped(slices, gaps)
    for index, run in enumerate(runs):
        beside = steps[max(index - 1, 0) : index] + steps[index + 1 : index + 2]
        around = thicknesses[max(run.start - 1, 0) : run.stop + 2]
        is_alone = len(run) == 1 and any(len(other) == 1 for other in runs[index + 1 : index + 2])
        if numbered or (is_alone and not np.ptp(around) > 0) or not _is_meant(steps[index], len(run), beside, around):
            raise _why_uneven(source, slices, gaps, None if numbered else run.start)
    thinnest = min((step for step, run in zip(steps, runs) if len(run) > 1), default=min(steps))
    if gaps.max() > _MOST_THINNER * thinnest:
        raise _why_uneven(source, slices, gaps, None)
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


def _is_meant(step: float, count: int, beside: Sequence[float], thicknesses: Array) -> bool:
    """Whether a run of `count` gaps is as the scanner made it, by the runs beside it and the slices' thicknesses."""
    is_between_equals = len(beside) == 2 and _is_same_gap(*beside)
    changes_thickness = bool(np.ptp(thicknesses) > SAME_PLACE)
    if count == 1:  # only the joint between two runs
        if len(beside) == 2:
            return not is_between_equals and step < 1.5 * max(beside)
        return changes_thickness and step <= thicknesses.max() + _SAME_GAP
    if changes_thickness or not any(step > 1.5 * other and _are_multiples(step / other, 0.1) for other in beside):
        return True
    # Every second slice may be lost, as far as the positions tell. That is likely of a short run, or one amid others.
    return not is_between_equals and (count > 2 or bool(np.isnan(thicknesses).all()))


def _numbers_skipped(slices: Sequence[Frame], gaps: Array) -> bool:
    """Whether the slices' own numbers grow with their positions, and so skip where the gaps are wide."""
    keyword = "InStackPositionNumber" if slices[0].values["InStackPositionNumber"] else "InstanceNumber"
    jumps = np.diff([each.number(keyword) for each in slices])
    if not ((jumps > 0).all() or (jumps < 0).all()) or not np.ptp(jumps):
        return False
    steps = gaps / np.abs(jumps)
    return _is_same_gap(steps.min(), steps.max())


def _are_multiples(ratios: Array | float, within: float) -> bool:
    return bool(np.abs(ratios - np.round(ratios)).max() < within)


def _why_uneven(source: Path, slices: Sequence[Frame], gaps: Array, odd: int | None) -> VoxcError:
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    usual = gaps.min() if _are_multiples(gaps / gaps.min(), 0.2) and usual < 2.2 * gaps.min() else usual
    steps = gaps / usual
    is_missing = _are_multiples(steps, 0.2) and steps.round().min() == 1 and steps.max() > 1.5
    odd = int(np.abs(gaps - usual).argmax()) if odd is None or _is_same_gap(gaps[odd], usual) else odd
    where = f"{slices[odd].name} and {slices[odd + 1].name} are {gaps[odd]:.4g} mm apart"
    if is_missing and len(set(each.text("SliceThickness") for each in slices)) == 1:
        missing = int(steps.round().sum()) - len(gaps)
        return VoxcError(
            f"{missing} slice(s) are missing from {source}: {where}, not {usual:.4g}; copy the whole series again"
        )
    return _uneven(source, f"{where}, unlike those beside them")


def _uneven(source: Path, where: str) -> VoxcError:
    return VoxcError(
        f"the slices of {source} are unevenly spaced: {where}; if some are missing, copy the whole series again, "
        "and otherwise resample it onto an even grid"
    )
