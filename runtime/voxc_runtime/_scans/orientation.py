"""Turns a scan's axes into those that a model was trained on."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from .._arrays import Array
from .._errors import ArgumentError

_DIRECTIONS = (("R", "L"), ("A", "P"), ("S", "I"))  # in which each of NIfTI's world axes grows, and shrinks


@dataclass(frozen=True)
class Turn:
    """Gives a view of an array, with its last three axes in another order and direction."""

    sources: tuple[int, ...] = (0, 1, 2)
    steps: tuple[int, ...] = (1, 1, 1)

    def __call__(self, array: Array) -> Array:
        moved = np.moveaxis(array, [source - 3 for source in self.sources], [-3, -2, -1])
        first, second, third = self.steps
        return moved[..., ::first, ::second, ::third]

    def reversed(self) -> "Turn":
        return Turn(self.sources[::-1], self.steps[::-1])

    def then(self, other: "Turn") -> "Turn":
        steps = (self.steps[source] * step for source, step in zip(other.sources, other.steps))
        return Turn(tuple(self.sources[source] for source in other.sources), tuple(steps))


def checked_orientation(orient: object) -> str:
    code = orient.strip().upper() if isinstance(orient, str) else ""
    if len(code) != 3 or not all(set(pair) & set(code) for pair in _DIRECTIONS):
        raise ArgumentError(f"orient must have one each of R or L, A or P, and S or I, as RAS does, not {orient!r}")
    return code


def turn_to(code: str, affine: npt.ArrayLike) -> Turn:
    """In an oblique scan, each world axis gets the voxel axis that is nearest to it."""
    cosines = _rotation(affine).round(4)  # at 45 degrees, the last bits of a header would decide
    found: dict[str, tuple[int, int]] = {}
    for _ in range(3):
        world, voxel = divmod(int(np.abs(cosines).argmax()), 3)
        along, against = _DIRECTIONS[world]
        step = 1 if cosines[world, voxel] > 0 else -1
        found |= {along: (voxel, step), against: (voxel, -step)}
        cosines[world, :] = cosines[:, voxel] = 0
    sources, steps = zip(*(found[letter] for letter in code))
    return Turn(sources, steps)


def _rotation(affine: npt.ArrayLike) -> Array:
    try:
        matrix = np.asarray(affine, np.float64)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"affine must be a 4x4 matrix of numbers: {error}") from error
    if matrix.shape != (4, 4):
        raise ArgumentError(f"affine must be a 4x4 matrix, and has shape {matrix.shape}")
    axes = matrix[:3, :3]
    if not np.isfinite(axes).all() or np.linalg.matrix_rank(axes) < 3:
        raise ArgumentError("the scan's affine does not give each axis a direction; mend it, or leave orient out")
    left, _, right = np.linalg.svd(axes / np.linalg.norm(axes, axis=0))
    rotation: Array = left @ right
    return rotation
