"""One file with all that a GPU machine needs besides NumPy and PyTorch: the runner, the runtime and the modules."""

import io
import json
import lzma
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import voxc_runtime
from voxc_runtime._files import whole_file

from .jobs import CASES, Case
from .runner import FILES

# Every module has a copy of the CUDA runtime, which a dictionary this large stores once.
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 32 << 20}]
_MAIN = f"import sys\n\nfrom {__package__}.runner import main\n\nsys.exit(main())\n"


def write_bundle(cases: Sequence[Case], folder: Path, path: Path) -> None:
    """The folder has the cases' files."""
    packed = io.BytesIO()
    with lzma.open(packed, "wb", filters=_COMPRESSION) as stream, tarfile.open(fileobj=stream, mode="w|") as files:
        for name in dict.fromkeys(case[key] for case in cases for key in ("file", "network") if key in case):
            files.add(folder / name, name)
    with whole_file(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("__main__.py", _MAIN)
        # The saved networks name classes of the benchmarks.
        for package in (Path(voxc_runtime.__file__).parent, Path(__file__).parents[1]):
            for source in sorted(package.rglob("*.py")):
                bundle.write(source, source.relative_to(package.parent))
        bundle.writestr(CASES, json.dumps(cases))
        bundle.writestr(FILES, packed.getvalue(), zipfile.ZIP_STORED)
