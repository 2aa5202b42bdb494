"""Reads a recipe from a TOML file. docs/recipes.md has its keys."""

import dataclasses
import difflib
import re
from collections.abc import Collection
from typing import Any

from .._errors import ArgumentError
from .._files import FilePath, user_path
from .._toml import read_toml
from .modalities import modality_named
from .recipe import STEPS, Recipe
from .recipe_parts import HIGHEST_LABEL, Channel, KeepLargest, Resampling, Resize
from .settings import choice, flag, items, reals, text, whole

_ORDERS = {"nearest": 0, "linear": 1}
_MONAI_MODES = {"bilinear": "linear", "trilinear": "linear"}
_AXES = ("xyz", "xzy", "yxz", "yzx", "zxy", "zyx")
_KEYS = {
    "orientation": ("to",),
    "spacing": ("mm", "mode"),
    "resize": ("size", "mode", "align_corners"),
    "intensity": ("range", "percentiles", "rescale", "to", "clip", "zscore", "nonzero", "channel_wise", "name"),
    "crop": ("foreground", "margin"),
    "windows": ("axes", "size", "overlap", "blend", "mirror", "pad"),
    "scores": ("are", "activation", "mode", "regions", "paint_order", "labels_first"),
    "postprocessing": ("keep_largest", "connectivity", "count"),
}
_INTENSITY = re.compile("intensity[2-9]?")


def read_recipe(path: FilePath) -> Recipe:
    file = user_path(path)
    document = read_toml(file, "recipe")
    try:
        return _recipe(document)
    except ArgumentError as error:
        raise ArgumentError(f"in the recipe {file}, {error}") from None


def _recipe(document: dict[str, Any]) -> Recipe:
    check_keys("the file", document, (*_KEYS, "labels", "steps", "modality", *filter(_INTENSITY.fullmatch, document)))
    if not document:
        raise ArgumentError("there is no setting; give it at least one table, such as [spacing]")
    orientation, spacing, crop, windows, scores = (
        _table(name, document.get(name, {})) for name in ("orientation", "spacing", "crop", "windows", "scores")
    )
    cleaning = _table("postprocessing", document.get("postprocessing", {}))
    parts = {key: cleaning[key] for key in ("connectivity", "count") if key in cleaning}
    tables = _steps(document)
    channels, *later_channels = [_channels(document[name]) for name in tables if _INTENSITY.fullmatch(name)] or [()]
    steps = ["spacing" if name == "resize" else name.rstrip("23456789") for name in tables]
    if {"spacing", "resize"} <= document.keys():
        raise ArgumentError("a scan is resampled only once, by [spacing] or by [resize]; leave one of them out")
    return Recipe(
        steps=(*steps, *(step for step in STEPS if step not in steps)),
        orientation=_needed(orientation, "orientation", "to") if "orientation" in document else None,
        transpose=tuple(map("xyz".index, choice("axes", windows.get("axes", "xyz"), _AXES))),
        spacing=reals("mm of [spacing]", _needed(spacing, "spacing", "mm"), (3,)) if "spacing" in document else None,
        image_resampling=_resampling("spacing", spacing),
        score_resampling=_resampling("scores", scores),
        crop=crop.get("foreground", "positive") if "crop" in document else None,
        margin=crop.get("margin", 0),
        resize=_resize(_table("resize", document["resize"])) if "resize" in document else None,
        channels=channels,
        later_channels=tuple(later_channels),
        window=windows.get("size"),
        overlap=windows.get("overlap"),
        blend=windows.get("blend"),
        mirror=windows.get("mirror", ()),
        pad_mode=windows.get("pad", "constant"),
        activation=scores.get("activation"),
        labels=read_labels(document.get("labels", {})),
        regions=scores.get("regions", ()),
        scores_are=scores.get("are"),
        paint_order=scores.get("paint_order", ()),
        postprocessing=tuple(
            dataclasses.replace(step, **parts) for step in read_keep_largest(cleaning.get("keep_largest", []))
        ),
        labels_first=scores.get("labels_first", False),
        modalities=read_modalities(document.get("modality", [])),
    )


def read_keep_largest(given: object) -> tuple[KeepLargest, ...]:
    return tuple(
        KeepLargest(tuple(each) if isinstance(each, list) else (each,)) for each in items("keep_largest", given)
    )


def read_modalities(given: object) -> tuple[str, ...]:
    """People write "MRI" and "PET" for DICOM's "MR" and "PT"."""
    names = [text("modality", name) for name in (given if isinstance(given, list) else [given])]
    return tuple(modality_named(name) or name for name in names)


def _steps(document: dict[str, Any]) -> list[str]:
    """The order changes the numbers. TOML gives tables none, and tools sort them, so it is never taken from theirs."""
    used = [name for name in document if name in (*STEPS, "resize") or _INTENSITY.fullmatch(name)]
    if "steps" not in document and len(used) > 1:
        listed = ", ".join(f'"{name}"' for name in used)
        raise ArgumentError(f"the order of the steps is not given; put it in the first line, as steps = [{listed}]")
    known = dict.fromkeys((*STEPS, "resize", *used))
    steps = [choice("each of steps", step, known) for step in items("steps", document.get("steps", used))]
    if sorted(steps) != sorted(used):
        raise ArgumentError(f"steps must name each step that has a table once: it is {steps}, and they are {used}")
    return steps


def _resize(table: dict[str, Any]) -> Resize:
    mode = text("mode of [resize]", table.get("mode", "linear"))
    return Resize(_needed(table, "resize", "size"), _MONAI_MODES.get(mode, mode), table.get("align_corners", False))


def _channels(tables: object) -> tuple[Channel, ...]:
    return tuple(map(_channel, tables if isinstance(tables, list) else [tables]))


def _channel(entries: object) -> Channel:
    table = _table("intensity", entries)
    name, joint = table.get("name", ""), not flag("channel_wise", table.get("channel_wise", True))
    to, clip = table.get("to", (0, 1)), table.get("clip", True)
    if flag("zscore", table.get("zscore", False)):
        check_keys("[intensity] with zscore", table, ("zscore", "nonzero", "channel_wise", "name"))
        return Channel(name, "zscore", masked=flag("nonzero", table.get("nonzero", False)), joint=joint)
    if flag("rescale", table.get("rescale", False)):
        check_keys("[intensity] with rescale", table, ("rescale", "to", "channel_wise", "name"))
        return Channel(name, "rescale", to=to, joint=joint)
    if "percentiles" in table:
        check_keys("[intensity] with percentiles", table, ("percentiles", "to", "clip", "channel_wise", "name"))
        return Channel(name, "percentiles", table["percentiles"], to=to, clip=clip, joint=joint)
    if "range" not in table:
        raise ArgumentError(
            "[intensity] needs range = [LOW, HIGH], percentiles = [LOW, HIGH], rescale = true or zscore = true"
        )
    check_keys("[intensity] with a range", table, ("range", "to", "clip", "zscore", "name"))
    return Channel(name, "range", table["range"], to=to, clip=clip)


def _resampling(name: str, table: dict[str, Any]) -> Resampling:
    mode = choice(f"mode of [{name}]", table.get("mode", "linear"), (*_ORDERS, *_MONAI_MODES))
    return Resampling(_ORDERS[_MONAI_MODES.get(mode, mode)])


def read_labels(table: object) -> tuple[tuple[int, str], ...]:
    if not isinstance(table, dict) or any(isinstance(value, str) for value in table.values()):
        raise ArgumentError("labels must be a table, [labels], with lines such as spleen = 1")
    return tuple(sorted((whole(f"the label {name!r}", value, 0, HIGHEST_LABEL), name) for name, value in table.items()))


def _table(name: str, table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ArgumentError(f"{name} must be a table, [{name}], with the keys {', '.join(_KEYS[name])}")
    check_keys(f"[{name}]", table, _KEYS[name])
    return table


def _needed(table: dict[str, Any], name: str, key: str) -> Any:
    if key not in table:
        raise ArgumentError(f"[{name}] needs the key {key}")
    return table[key]


def check_keys(where: str, table: dict[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            near = difflib.get_close_matches(key.lower(), known, 1)
            remedy = f"did you mean {near[0]}?" if near else f"it takes {', '.join(known)}"
            raise ArgumentError(f"{where} has the unknown key {key!r}; {remedy}")
