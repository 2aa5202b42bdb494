"""Networks by name, as graphs."""

import tempfile
from pathlib import Path

from torch import Tensor, nn

from voxc.frontend.models import import_model
from voxc.ir.graph import Graph
from voxc_runtime import ArgumentError

from .. import networks
from ..modern import MODERN
from ..zoo import TIMED

USUAL_NETWORKS = (*networks.LARGE, *networks.NETWORKS)


def network_names() -> list[str]:
    return [*networks.LARGE, *networks.NETWORKS, *TIMED, *MODERN]


def is_network(name: str) -> bool:
    return name.endswith(".onnx") or name in network_names()


def check_names(names: list[str]) -> None:
    if unknown := [name for name in names if name not in network_names()]:
        raise ArgumentError(f"there is no network '{unknown[0]}'; choose from {', '.join(network_names())}")


def network_graph(name: str) -> Graph:
    """The name may be that of an ONNX file."""
    if name.endswith(".onnx"):
        return import_model(name)
    check_names([name])
    return exported(*networks.build(name))


def exported(network: nn.Module, x: Tensor) -> Graph:
    with tempfile.TemporaryDirectory() as folder:
        networks.export(network, x, path := Path(folder, "model.onnx"))
        return import_model(path)
