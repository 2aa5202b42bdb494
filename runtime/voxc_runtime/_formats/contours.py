"""The outlines of a mask, along the edges of its pixels, so that they hold exactly its pixels and its area."""

import numpy as np

from .._arrays import Array


def outlines(mask: Array) -> list[Array]:
    """A polygon for each connected piece of a (rows, columns) mask, as (column, row) with pixels' centres at integers.

    A slit of no width joins each hole to its piece's outline, which is DICOM's keyhole technique. So no polygon lies
    inside another, and it does not matter whether a reader fills their union or takes every second one for a hole.
    """
    inside = np.pad(mask, 1)
    slits = _slits(inside)
    # The four pixels around each corner. Edges leave it east, south, west and north, with the mask on their right.
    above_left, above, left, here = inside[:-1, :-1], inside[:-1, 1:], inside[1:, :-1], inside[1:, 1:]
    leaving = [
        here & ~above,
        left & (~here | slits[1:, 1:]),
        above_left & ~left,
        above & (~above_left | slits[:-1, 1:]),
    ]
    edges, width = np.stack(leaving, axis=-1).reshape(-1, 4), here.shape[1]
    corners, directions = np.nonzero(edges)
    ends: Array = corners + np.array([1, width, -1, -width])[directions]
    turns: Array = (
        directions[:, np.newaxis] + [1, 0, 3]
    ) % 4  # to the right first, so pixels that only touch stay apart
    onward = turns[np.arange(len(turns)), edges[ends[:, np.newaxis], turns].argmax(axis=1)]
    following = np.searchsorted(4 * corners + directions, 4 * ends + onward).tolist()

    polygons = []
    for edge in range(len(following)):
        loop = []
        while following[edge] >= 0:
            loop.append(edge)
            following[edge], edge = -1, following[edge]
        if loop:
            bends = ends[loop][onward[loop] != directions[loop]]
            polygons.append(np.column_stack([bends % width, bends // width]) - 0.5)
    return polygons


def _slits(inside: Array) -> Array:
    """The pixels whose left edge is cut. From each hole's first pixel a cut runs north, until it leaves the mask."""
    from scipy import ndimage

    slits = np.zeros_like(inside)
    gaps, _ = ndimage.label(~inside, np.ones((3, 3)))
    for number, (rows, _) in enumerate(ndimage.find_objects(gaps)[1:], 2):  # the first is the outside
        row, column = rows.start - 1, int(np.argmax(gaps[rows.start] == number))
        while inside[row, column - 1] and inside[row, column]:
            slits[row, column] = True
            row -= 1
    return slits
