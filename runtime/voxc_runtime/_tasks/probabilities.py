"""From a model's scores to the probability of each class or region, and from those to labels."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from .._arrays import Array
from .._errors import ArgumentError
from .._module import Module
from .._scans.fitting import scores_port
from .._scans.labels import Argmax, Regions
from .._scans.orientation import Turn
from .._scans.preparation import Prepared
from .._scans.recipe import Recipe
from .._scans.score_kinds import score_kind
from .refining import kept_box


class Probabilities:
    """Takes scores on the scan's grid. `paints` says that the channels are regions, whatever the recipe has."""

    def __init__(
        self, modules: Sequence[Module], recipe: Recipe | None, scores_are: str | None, paints: bool = False
    ) -> None:
        kind = scores_are or (recipe.score_kind(modules) if recipe else score_kind(modules))
        if kind is None:
            raise ArgumentError(
                "the model's graph does not show whether it gives logits or probabilities; say which with --scores-are"
            )
        self._regions, self._order = (recipe.regions, recipe.paint_order) if recipe else ((), ())
        self._is_single = scores_port(modules[0], slices=True).shape[1] == 1
        self._are_apart = (
            paints or self._is_single or bool(recipe and (recipe.regions or recipe.activation == "sigmoid"))
        )
        # A recipe's own activation has come before the scores were resampled.
        self._takes_logits = kind == "logits" and not (recipe and recipe.activation)

    def of(self, scores: Array, prepared: Prepared | None = None) -> Array:
        """In place. They are (classes, X, Y, Z), with any batch before. What was cropped away is background."""
        if self._takes_logits and self._are_apart:
            special.expit(scores, out=scores)
        elif self._takes_logits:
            scores -= scores.max(axis=-4, keepdims=True)
            np.exp(scores, out=scores)
            scores /= scores.sum(axis=-4, keepdims=True)
        if prepared:
            for axis, side in enumerate(kept_box(prepared), 1):
                for outside in (slice(side.start), slice(side.stop, None)):
                    part = prepared.turn(scores)[(*[slice(None)] * axis, outside)]
                    part[...] = 0
                    part[0] = not self._are_apart
        return scores

    def labels(self, probabilities: Array) -> Array:
        """(X, Y, Z), in Fortran's order."""
        planes, regions = probabilities.transpose(0, 3, 2, 1), self._regions or (1,) * self._is_single
        layout = (1, *planes.shape), Turn()
        collector = Regions(*layout, regions, 0.5, self._order) if regions else Argmax(*layout)
        for z in range(planes.shape[1]):
            collector.put(0, (slice(z, z + 1),), planes[:, z : z + 1])
        labels: Array = collector.result()[0].T
        return labels
