"""Finds a bundle's files, and gives its graph and its recipe."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Channel, Recipe, modality_named, user_path

from ...ir.graph import Graph
from ..nnunet.network import INPUT
from ..scores import scores_shape
from ..sizes.shapes import InputShapes, TypicalShapes
from .config import Component, Config, Unsupported, read_document
from .labelling import Labelling
from .network import read_network
from .preparation import with_inferer, with_preprocessing

_ENDINGS = (".json", ".yaml", ".yml")
_TYPICAL = 96  # of an open size: every stride up to 32 divides it


def is_bundle(model: object) -> bool:
    if not isinstance(model, str | os.PathLike):
        return False
    configs = user_path(model) / "configs"
    return any(os.path.exists(configs / f"{name}{end}") for name in ("inference", "metadata") for end in _ENDINGS)


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = root = user_path(path)
        files = [file for end in _ENDINGS if (file := root / "configs" / f"inference{end}").exists()]
        if len(files) != 1:
            found = " and ".join(file.name for file in files) or "no inference.json or inference.yaml"
            raise VoxcError(f"{root / 'configs'} has {found}; a bundle needs just one, which says how it is run")
        self._config = Config(files[0], root)
        metadata = root / "configs" / "metadata.json"
        formats = _member(read_document(metadata), "network_data_format") if metadata.exists() else {}
        self._input, self._output = (_only(_member(formats, side)) for side in ("inputs", "outputs"))

    def imported(
        self,
        input_shapes: InputShapes | None,
        typical_shapes: TypicalShapes | None,
        dump: Path | None,
        given: Recipe | None = None,
    ) -> tuple[Graph, Recipe]:
        """Where a recipe is `given`, none of the bundle's transforms is read."""
        from ..models import import_model

        recipe, labelling = given, None
        if recipe is None:
            recipe = with_inferer(with_preprocessing(self._preprocessing()), self._inferer())
            labelling = Labelling(self._part("postprocessing"))
        network = read_network(self._root, self._config, self._definition)
        if not input_shapes:
            input_shapes = {INPUT: (1, self._channels(), *(recipe.window or "DHW"))}
            if not recipe.window and not typical_shapes:
                typical_shapes = {INPUT: (1, self._channels(), *[_TYPICAL] * 3)}
        elif labelling and all(isinstance(size, int) for shape in input_shapes.values() for size in shape):
            recipe = replace(recipe, window=None)
        graph = import_model(network, input_shapes, dump, typical_shapes)
        shape, classes = scores_shape(graph)
        try:
            if labelling:
                recipe = self._described(labelling.completed(recipe, classes), shape[1], classes)
            recipe.check_fits(shape, classes)
        except ArgumentError as error:
            raise VoxcError(f"in the bundle {self._root}, {error}") from None
        return graph, recipe

    def _evaluator(self) -> Component | None:
        evaluator = self._config.get("evaluator")
        if not isinstance(evaluator, Component):
            return None
        if evaluator.name != "SupervisedEvaluator":
            raise evaluator.unsupported()
        for argument in {"prepare_batch", "iteration_update"}.intersection(evaluator.arguments):
            raise evaluator.unsupported(f"with its own {argument}")
        return evaluator

    def _part(self, name: str) -> Any:
        """MONAI runs what the evaluator is given, whatever else the file defines."""
        evaluator = self._evaluator()
        return evaluator.get(name, None) if evaluator else self._config.get(name)

    def _inferer(self) -> Component | None:
        inferer = self._part("inferer")
        if inferer is not None and not isinstance(inferer, Component):
            raise self._config.error(("inferer",), "has no _target_; mend it")
        return inferer

    def _preprocessing(self) -> Any:
        part: Any = self._evaluator()
        for key in ("val_data_loader", "dataset", "transform"):
            part = part.get(key, None) if isinstance(part, Component) else None
        if (chain := part or self._config.get("preprocessing")) is None:
            raise VoxcError(f"{self._config.file} has no preprocessing; say how a scan is prepared with --recipe")
        return chain

    def _definition(self) -> Any:
        evaluator = self._config.get("evaluator")
        given = evaluator.get("network", None) if isinstance(evaluator, Component) else None
        return given or self._config.get("network") or self._config.get("network_def")

    def _channels(self) -> int:
        try:
            definition = self._definition()
            count = definition.get("in_channels", None) if isinstance(definition, Component) else None
        except Unsupported:  # the network is then the TorchScript
            count = None
        return next(each for each in (count, self._input.get("num_channels"), 1) if isinstance(each, int))

    def _described(self, recipe: Recipe, channels: int, classes: int) -> Recipe:
        """With the modality, and the names of the channels and the labels, as far as the metadata fit the network."""
        modality = modality_named(str(self._input.get("modality")))
        inputs, outputs = _names(self._input), _names(self._output)
        rules = recipe.channels or (Channel(),)
        if channels > 1 and sorted(inputs) == list(range(channels)) and len(rules) in (1, channels):
            rules = tuple(replace(rules[number % len(rules)], name=inputs[number]) for number in range(channels))
            recipe = replace(recipe, channels=rules)
        if recipe.regions or (classes == 1 and list(outputs) == [0]):
            painted = recipe.regions or (1,)
            outputs = {label: outputs[number] for number, label in enumerate(painted) if number in outputs}
        labels = [(value, name) for value, name in outputs.items() if recipe.regions or value < max(classes, 2)]
        return replace(recipe, labels=tuple(sorted(labels)), modalities=(modality,) if modality else ())


def _member(table: dict[str, Any], key: str) -> dict[str, Any]:
    member = table.get(key)
    return member if isinstance(member, dict) else {}


def _only(ports: dict[str, Any]) -> dict[str, Any]:
    return _member(ports, next(iter(ports)) if len(ports) == 1 else "image" if "image" in ports else "pred")


def _names(port: dict[str, Any]) -> dict[int, str]:
    listed = _member(port, "channel_def").items()
    return {int(key): name for key, name in listed if key.isdecimal() and len(key) < 6 and isinstance(name, str)}
