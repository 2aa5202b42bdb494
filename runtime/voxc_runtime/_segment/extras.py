"""The libraries that the runtime needs only for scans."""

import importlib.util
from collections.abc import Sequence

from .._errors import VoxcError

# Each has its name for `import`, and for pip.
SCANS = (
    *((name, name) for name in ("imagecodecs", "isal", "nibabel", "pydicom", "scipy", "SimpleITK", "tifffile")),
    ("nrrd", "pynrrd"),
    ("PIL", "pillow"),
)
TERMINAL = (("rich", "rich"), ("typer", "typer"))
DASK = (("distributed", "distributed"),)


def require(libraries: Sequence[tuple[str, str]], extra: str) -> None:
    """Before any work, since some are first used when the labels are written."""
    if missing := [package for name, package in libraries if not importlib.util.find_spec(name)]:
        raise VoxcError(
            f"this needs the runtime's `{extra}` extra; run `pip install './runtime[{extra}]'` in voxc's source "
            f"folder, or `pip install {' '.join(missing)}`"
        )
