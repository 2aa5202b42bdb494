"""The public function that labels an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import Array
from .._errors import ArgumentError, VoxcError
from .._module import Module
from .channels_last import channels_first
from .recipe import Recipe, shared_recipe
from .sliding import Progress, Slider, with_every_axis


class _Default(str):
    """A default that gives way to a recipe, as the same word from the caller does not."""


_MONAI, _CONSTANT = _Default("monai"), _Default("constant")


def sliding_window(
    module: Module | Sequence[Module],
    volume: npt.ArrayLike,
    convention: str = _MONAI,
    *,
    overlap: float | None = None,
    blend: str | None = None,
    pad_mode: str = _CONSTANT,
    mirror: str | Sequence[int] | None = None,
    axes: str | None = None,
    orient: str | None = None,
    affine: npt.ArrayLike | None = None,
    regions: str | Sequence[int] | None = None,
    scores: bool | None = None,
    scores_are: str | None = None,
    ensemble: str = "full",
    prepared: bool = False,
    postprocessing: bool = True,
    window: str | Sequence[int] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Array:
    """The blended float32 scores (N, classes, D, H, W) of a volume, or its labels (N, D, H, W).

    A module's recipe prepares the volume and supplies the defaults, as in `segment`. That needs `affine`.

    Args:
        module: Its input's size is the window. A list is an ensemble, whose scores are averaged.
        volume: (N, C, D, H, W). A batch or channel axis of size 1 may be left out.
        convention: "monai" or "nnunet", and by default a recipe's. It places and weighs the windows, and sets the
            defaults.
        overlap: The share of a window that the next one repeats.
        blend: "gaussian" or "constant".
        pad_mode: "constant" (zeros), "reflect", "replicate" or "circular", for an axis shorter than the window.
            By default it is the recipe's, or else "constant".
        mirror: Averages over every subset of these axes, flipped: the window's (0, 1, 2), or the scan's "xyz".
        axes: "zyx" shows the model the volume's axes in reverse. It is "xyz" by default if there is no `affine`.
        orient: Shows the model the scan in this orientation, such as "RAS". It needs `affine`.
        affine: From voxels to the world, as in NIfTI. It says that the volume's axes are in a file's order.
        regions: Gives labels: one for each channel of a sigmoid model, painted in order where its probability is
            over 0.5.
        scores: False gives labels, with no need of memory for all the scores.
        scores_are: "logits" or "probabilities", where the model's graph does not show which.
        ensemble: "adaptive" gives a window no other folds or mirrorings if the first is sure that all is background.
        prepared: Says that the volume is prepared already. Of a recipe, only what the scores mean is then taken.
        postprocessing: False leaves out the recipe's postprocessing.
        window: For a module with open sizes, such as (96, 96, 96). By default it takes the volume whole, padded to the
            nearest size that works.
        threads: In place of each module's own.
        progress: Called with the windows done, and their total.
    """
    modules = list(module) if isinstance(module, Sequence) else [module]
    if not modules or not all(isinstance(each, Module) for each in modules):
        raise ArgumentError("the first argument must be a module from voxc_runtime.load, or a list of them")
    modules = list(map(channels_first, modules))
    settings: dict[str, Any] = {
        "convention": None if convention is _MONAI else convention,
        "overlap": overlap,
        "blend": blend,
        "pad_mode": None if pad_mode is _CONSTANT else pad_mode,
        "mirror": mirror,
        "axes": axes,
        "orient": orient,
        "regions": regions,
        "scores": regions is None if scores is None else scores,
        "scores_are": scores_are,
        "ensemble": ensemble,
        "window": window,
        "threads": threads,
    }
    if prepared and settings["scores"]:
        return Slider(modules, **settings)(volume, affine, progress)
    recipe = shared_recipe(modules)
    if recipe and not prepared:
        return _by_recipe(modules, recipe, volume, affine, progress, settings | {"postprocessing": postprocessing})
    if recipe:  # it still says what the scores mean
        settings["regions"] = (recipe.regions or None) if regions is None else regions
        settings["paint_order"] = recipe.paint_order
        settings["scores_are"] = recipe.score_kind(modules) if scores_are is None else scores_are
    return Slider(modules, **settings)(volume, affine, progress)


def _by_recipe(
    modules: Sequence[Module],
    recipe: Recipe,
    volume: npt.ArrayLike,
    affine: npt.ArrayLike | None,
    progress: Progress | None,
    settings: dict[str, Any],
) -> Array:
    if affine is None:
        raise ArgumentError(
            "the module has a recipe that prepares a raw scan; give the scan's affine, or prepared=True if the volume "
            "is prepared already"
        )
    try:
        from .predict import Predictor
    except ModuleNotFoundError as error:
        raise VoxcError("following a module's recipe needs SciPy; run `pip install scipy`") from error

    predictor = Predictor([fold for module in modules for fold in module._folds()], recipe, **settings)
    report = None if progress is None else lambda stage, done, total: progress(done, total)
    results = [
        predictor.predict(predictor.prepare(sample, affine), report)
        for sample in with_every_axis(volume, predictor.channels)
    ]
    return np.stack(results) if len(results) > 1 else results[0][np.newaxis]
