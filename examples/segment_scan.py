"""Takes a scan from its file to a label map, and draws a slice with its labels.

python examples/segment_scan.py model.voxc scan.nii.gz labels.nii.gz slice.png
"""

import argparse

import nibabel
import numpy as np
from matplotlib.figure import Figure

import voxc_runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("module", "scan", "labels", "picture"):
        parser.add_argument(name)
    arguments = parser.parse_args()

    module = voxc_runtime.load(arguments.module)
    scan = nibabel.load(arguments.scan)
    volume = scan.get_fdata(dtype=np.float32)
    # Prepare the scan exactly as in training: this model saw z-scores, in RAS, at the scan's own spacing.
    volume = (volume - volume.mean()) / volume.std()
    labels = voxc_runtime.sliding_window(module, volume, orient="RAS", affine=scan.affine, scores=False)[0]
    label_map = nibabel.Nifti1Image(labels, scan.affine)
    nibabel.save(label_map, arguments.labels)
    draw(scan, label_map).savefig(arguments.picture, dpi=150)


def draw(scan: nibabel.Nifti1Image, label_map: nibabel.Nifti1Image) -> Figure:
    """The axial slice with the most labelled voxels."""
    scan, label_map = map(nibabel.as_closest_canonical, (scan, label_map))
    labels = np.asarray(label_map.dataobj)
    z = int(np.count_nonzero(labels, axis=(0, 1)).argmax())
    width, height, _ = scan.header.get_zooms()
    view = {"origin": "lower", "aspect": height / width, "interpolation": "nearest"}
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(scan.dataobj[:, :, z].T, cmap="gray", **view)
    overlay = np.ma.masked_equal(labels[:, :, z].T, 0)
    axes.imshow((overlay - 1) % 10, cmap="tab10", vmin=0, vmax=9, alpha=0.5, **view)
    axes.set(title=f"Axial slice {z}", xlabel="left to right", ylabel="posterior to anterior", xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    main()
