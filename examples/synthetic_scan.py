"""Makes the README's picture: a synthetic CT of ellipsoids, labelled by a two-layer network with set weights.

python examples/synthetic_scan.py FOLDER
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import onnx
from onnx import helper, numpy_helper

import voxc
import voxc_runtime

SHAPE, SPACING, WINDOW = (160, 112, 90), (2.0, 2.0, 3.0), (1, 1, 64, 64, 64)
# Each organ's Hounsfield units, and the centre and the radii of its ellipsoids, in RAS millimetres.
ORGANS = {
    "liver": (120, [((55, 5, -22), (72, 62, 50)), ((0, 28, -12), (55, 32, 26))]),
    "lungs": (-750, [((side * 68, -2, 72), (52, 64, 58)) for side in (-1, 1)]),
    "heart": (280, [((-16, 22, 52), (42, 38, 38))]),
    "kidneys": (200, [((side * 62, -30, -88), (24, 22, 38)) for side in (-1, 1)]),
    "aorta": (360, [((-16, -26, -30), (12, 12, 125))]),
    "spine": (600, [((0, -58, level), (19, 17, 12)) for level in range(-135, 140, 27)]),
}
RECIPE = """steps = ["orientation", "spacing"]
[orientation]
to = "RAS"
[spacing]
mm = [2.0, 2.0, 2.5]
mode = "nearest"
[labels]
""" + "".join(f"{name} = {label}\n" for label, name in enumerate(ORGANS, 1))


def phantom() -> tuple[nibabel.Nifti1Image, np.ndarray]:
    """The scan, and its true labels."""
    lines = [(np.arange(size) - size / 2) * step for size, step in zip(SHAPE, SPACING)]
    places = np.meshgrid(*lines, indexing="ij", sparse=True)

    def inside(centre: tuple[int, ...], radii: tuple[int, ...]) -> np.ndarray:
        return sum(((place - at) / radius) ** 2 for place, at, radius in zip(places, centre, radii)) < 1

    voxels = np.select([inside((0, 0, 20), (138, 88, 500)), inside((0, 0, 20), (150, 100, 500))], [30, -100], -1000)
    labels = np.zeros(SHAPE, np.uint8)
    for label, (units, parts) in enumerate(ORGANS.values(), 1):
        organ = np.any([inside(*part) for part in parts], axis=0)
        voxels[organ], labels[organ] = units, label
    voxels = voxels + np.random.default_rng(0).normal(0, 18, SHAPE)
    return nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([*SPACING, 1])), labels


def network() -> onnx.ModelProto:
    """Each voxel votes for the organ whose intensity is near its own, and 3x3x3 neighbours' votes are averaged."""
    means = np.array([1e4, *(units for units, _ in ORGANS.values())])  # nothing votes for the background
    weights = {
        "scale": np.full((len(means), 1, 1, 1, 1), 1 / 60),
        "shift": -means / 60,
        "one": np.array(1),
        "box": np.eye(len(means))[..., None, None, None] * np.full((3, 3, 3), 1 / 27),
        "background": 0.3 * np.eye(len(means))[0],
    }
    nodes = [
        helper.make_node("Conv", ["scan", "scale", "shift"], ["difference"]),
        helper.make_node("Abs", ["difference"], ["distance"]),
        helper.make_node("Sub", ["one", "distance"], ["nearness"]),
        helper.make_node("Relu", ["nearness"], ["votes"]),
        helper.make_node("Conv", ["votes", "box", "background"], ["scores"], pads=[1] * 6),
    ]
    scan = helper.make_tensor_value_info("scan", onnx.TensorProto.FLOAT, WINDOW)
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, (1, len(means), *WINDOW[2:]))
    constants = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "votes", [scan], [scores], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    nibabel.save(phantom()[0], folder / "scan.nii")
    (folder / "recipe.toml").write_text(RECIPE)
    module = voxc.compile(network(), recipe=folder / "recipe.toml")
    results = {"report": folder / "volumes.csv", "preview": folder / "preview.png"}
    voxc_runtime.segment(module, folder / "scan.nii", folder / "labels.nii.gz", **results)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
