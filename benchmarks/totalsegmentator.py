"""From a raw CT's file to a file of labels by the task `total`, beside TotalSegmentator's own pipeline."""

import tempfile
from importlib import metadata
from pathlib import Path

from . import totalsegmentator_weights
from .nnunet import Job, Peer, file_to_file

TOTAL = Job((512, 512, 100), 118)  # in five parts, each a network of the published size


def benchmark_totalsegmentator(job: Job, threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        weights, scan, theirs = (Path(folder, name) for name in ("weights", "scans/case_0000.nii.gz", "theirs.nii.gz"))
        totalsegmentator_weights.write_weights(weights, "total", patch=job.window, features=job.features)
        name = f"TotalSegmentator {metadata.version('totalsegmentator')}"
        peer = Peer(name, [totalsegmentator_weights.__file__, weights, scan, theirs], theirs)
        return file_to_file(job, threads, Path(folder), ["totalsegmentator:total", "--weights", weights], peer)
