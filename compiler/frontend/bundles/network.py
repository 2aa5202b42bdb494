"""A bundle's network: one of MONAI's classes with the weights of a checkpoint, or else its TorchScript."""

import importlib.util
import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from voxc_runtime import VoxcError

from ...failures import cause
from ..pytorch.file import is_torchscript, read_torchscript
from .config import Component, Config, Unsupported

# Others of MONAI's classes download weights, or read files, as they are made.
CLASSES = (
    *("UNet", "Unet", "BasicUNet", "BasicUnet", "DynUNet", "DynUnet", "AttentionUnet", "VNet", "HighResNet"),
    *("SegResNet", "SegResNetDS", "UNETR", "SwinUNETR", "MedNeXt"),
)
_RENAMED = {"dimensions": "spatial_dims", "pos_embed": "proj_type"}  # since the first bundles were written


def read_network(root: Path, config: Config, definition: Callable[[], Any]) -> Any:
    """The checkpoint comes first, since MONAI would load that, and TorchScript beside it may be from before it."""
    weights, key = _checkpoint(root, config)
    script = weights if is_torchscript(weights) else weights.with_suffix(".ts")
    if script.is_file() and (script == weights or not weights.is_file() or not importlib.util.find_spec("monai")):
        return read_torchscript(script)
    if not weights.is_file():
        raise VoxcError(f"{root} has neither models/{weights.name} nor models/{script.name}; download its weights")
    try:
        name, arguments = _class_and_arguments(definition(), config)
    except Unsupported:
        if not script.is_file():
            raise
        return read_torchscript(script)
    if not (importlib.util.find_spec("monai") and importlib.util.find_spec("torch")):
        raise VoxcError(
            f"{root} has no {script.name}, so MONAI must make its network; "
            "run `pip install '.[monai]'` in voxc's source folder"
        )
    state = _state(weights, key)
    try:
        network = _made(name, arguments)
        network.load_state_dict(state)
    except Exception as error:  # a class raises every kind at arguments that it does not take
        raise VoxcError(
            f"{config.file} and {weights} do not make a {name}: {cause(error)}; use the files of one bundle"
        ) from None
    return network


def _checkpoint(root: Path, config: Config) -> tuple[Path, str]:
    """The file, and the network's key in one that holds more. Its folder may be one of the author's machine."""
    loaders = list(config.components("CheckpointLoader"))
    names = {PureWindowsPath(str(loader.get("load_path"))).name for loader in loaders}
    if len(names) > 1:
        raise loaders[1].unsupported("beside another")
    keys = loaders[0].keys("load_dict") if loaders else []
    return root / "models" / (names.pop() if names else "model.pt"), keys[0] if len(keys) == 1 else "model"


def _class_and_arguments(definition: Any, config: Config) -> tuple[str, dict[str, Any]]:
    remedy = "put its TorchScript in the bundle's models folder, as `python -m monai.bundle ckpt_export` writes it"
    if not isinstance(definition, Component):
        raise Unsupported(f"{config.file} defines no network; {remedy}")
    if definition.name not in CLASSES:
        raise Unsupported(f"{config.file} has the network {definition.name[:100]}, which voxc does not make; {remedy}")
    arguments = {key: definition.get(key) for key in definition.arguments}
    if inner := _component_in(arguments):
        raise Unsupported(f"{config.file} has {inner.name[:100]} in its network, which voxc does not make; {remedy}")
    return definition.name, arguments


def _component_in(value: Any) -> Component | None:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value if isinstance(value, Component) else next(filter(None, map(_component_in, members)), None)


def _made(name: str, arguments: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings(action="ignore"):
        kind = getattr(importlib.import_module("monai.networks.nets"), name)
        known = inspect.signature(kind).parameters
        given = {key if key in known else _RENAMED.get(key, key): value for key, value in arguments.items()}
        if name == "SwinUNETR" and "img_size" not in known:  # it only ever checked the size
            given.pop("img_size", None)
        return kind(**given)


def _state(path: Path, key: str) -> dict[str, Any]:
    """PyTorch's restricted reader makes only tensors and plain containers."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # it raises every kind
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise VoxcError(
                f"{path} names {named[1][:100]!r}, which is no part of a network's weights, so it is refused, and "
                "nothing in it was run; if you trust it, load it with PyTorch and save only its state dict"
            ) from None
        raise VoxcError(f"{path} is not a whole checkpoint of plain weights; download it again") from None
    if isinstance(content, dict):
        content = next((content[each] for each in (key, "state_dict") if isinstance(content.get(each), dict)), content)
    if not isinstance(content, dict) or not all(isinstance(name, str) for name in content):
        raise VoxcError(f"{path} holds no state dict; save the network's state_dict() in it")
    return {name.removeprefix("module."): tensor for name, tensor in content.items()}
