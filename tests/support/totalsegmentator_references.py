"""Writes what TotalSegmentator's pipeline makes of the scans in a folder.

Importing it changes nnU-Net for good, so this is a program of its own.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
import totalsegmentator.nnunet  # noqa: F401
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from totalsegmentator.map_to_binary import class_map

from benchmarks.totalsegmentator_weights import predict

folder = Path(sys.argv[1])
weights, scan = folder / "weights", folder / "scans" / "case_0000.nii.gz"
torch.set_num_threads = lambda count: None  # more threads only slow windows this small
# Its workers would each take seconds to start.
nnUNetPredictor.predict_from_files = lambda self, scans, labels, **_: self.predict_from_files_sequential(scans, labels)

predict(weights, scan, folder / "total.nii.gz")
predict(weights, scan, folder / "only.nii.gz", roi_subset=["liver", "spleen", "heart"])
predict(weights, folder / "wide.nii.gz", folder / "total-fast.nii.gz", mode="fast")
predict(weights, folder / "wide", folder / "dicom.nii.gz", mode="fast")

scan = folder / "padded.nii.gz"
coarse = predict(weights, scan, None, "body", "fast")
trunk = np.asarray(coarse.dataobj) == next(label for label, name in class_map["body"].items() if name == "body_trunc")
mask = nibabel.Nifti1Image(trunk.astype(np.uint8), coarse.affine)
predict(weights, scan, folder / "abdominal_muscles.nii.gz", "abdominal_muscles", crop=mask, crop_addon=[20, 20, 20])
