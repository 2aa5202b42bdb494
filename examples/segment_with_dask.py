"""Segments a folder of scans on a local Dask cluster. Workers need voxc_runtime and nibabel, not the compiler.

python examples/segment_with_dask.py model.voxc scans/ labels/ --workers 2
"""

import argparse
import os
import sys
from pathlib import Path

import nibabel
import numpy as np
from dask.distributed import Client, LocalCluster, as_completed

import voxc_runtime


def segment(module: voxc_runtime.Module, source: Path, destination: Path) -> None:
    scan = nibabel.load(source)
    volume = scan.get_fdata(dtype=np.float32)  # resample and normalise it here, as in training
    labels = voxc_runtime.sliding_window(module, volume, scores=False)[0]
    partial = destination.with_name(f".{destination.name}")  # so that a result that exists is whole
    nibabel.save(nibabel.Nifti1Image(labels, scan.affine), partial)
    os.replace(partial, destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("module", "scans", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    module = voxc_runtime.load(arguments.module)
    module.threads = max(1, module.threads // arguments.workers)  # the workers share this machine's cores
    arguments.labels.mkdir(parents=True, exist_ok=True)
    scans = [path for path in arguments.scans.glob("[!.]*") if path.name.lower().endswith((".nii", ".nii.gz"))]
    waiting = [path for path in sorted(scans) if not (arguments.labels / path.name).exists()]

    failures = 0
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=arguments.workers, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        shared = client.scatter(module, broadcast=True, hash=False)  # each worker gets it, and packs its weights, once
        tasks = {client.submit(segment, shared, path, arguments.labels / path.name): path for path in waiting}
        for task in as_completed(tasks):
            print(f"{tasks[task].name}: {task.exception() or 'done'}")
            failures += task.status != "finished"
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
