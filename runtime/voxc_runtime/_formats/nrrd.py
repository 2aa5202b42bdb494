"""NRRD files, by the format's definition. Their arrays are (channels, X, Y, Z) here.

pynrrd parses the fields and the numbers. It knows neither lists of data files nor hex, so those are undone first.
"""

import bz2
import io
import math
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .grid import Grid, completed
from .reading import damaged, numbered_files, scan_bytes
from .units import millimetres_in

_HEADER_END = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_LONGEST_HEADER = 1 << 24
_FIELDS = (
    *("type", "dimension", "sizes", "endian", "encoding", "line skip", "byte skip", "data file", "kinds", "centers"),
    *("spacings", "axis mins", "axis maxs", "units", "space", "space directions", "space origin", "space units"),
)
_SPELLINGS = {field.replace(" ", ""): field for field in _FIELDS} | {"centerings": "centers"}
_IN_ANY_CASE = ("type", "endian", "encoding", "kinds", "centers", "space", "space directions")
_TO_LPS = {
    **dict.fromkeys(("rightanteriorsuperior", "ras", "rast"), (-1, -1, 1)),
    **dict.fromkeys(("leftanteriorsuperior", "las", "last"), (1, -1, 1)),
    **dict.fromkeys(("leftposteriorsuperior", "lps", "lpst"), (1, 1, 1)),
}
_INFLATERS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    **dict.fromkeys(("gz", "gzip"), (b"\x1f\x8b", lambda: zlib.decompressobj(16 + zlib.MAX_WBITS))),
    **dict.fromkeys(("bz2", "bzip2"), (b"BZh", bz2.BZ2Decompressor)),
}
_ALONG_AXIS = ("spacings", "axis mins", "axis maxs")
_TEXTS = ("ascii", "text", "txt")


class _Header(NamedTuple):
    fields: Any
    data_files: list[Path]  # none, if the voxels follow the header
    length: int


def nrrd_data_files(path: Path) -> list[Path]:
    return _header(path).data_files


def read_nrrd(path: Path) -> tuple[Array, Grid]:
    header = _header(path)
    sizes = header.fields["sizes"].tolist()
    spatial = _spatial_axes(header.fields)
    others = [axis for axis in range(len(sizes)) if axis not in spatial]
    if sum(sizes[axis] > 1 for axis in others) > 1 or len(spatial) not in (1, 2, 3):
        raise VoxcError(f"{path} is {format_shape(sizes)}; give a 3D file, or one with channels")
    shape = (*(sizes[axis] for axis in spatial), 1, 1)[:3]
    grid = _grid(path, header.fields, spatial, shape)
    return _voxels(path, header).reshape(sizes[::-1]).T.transpose(*others, *spatial).reshape(-1, *shape), grid


def _header(path: Path) -> _Header:
    import nrrd

    start = scan_bytes(path, 1 << 16)
    start = start if _HEADER_END.search(start) else scan_bytes(path, _LONGEST_HEADER)
    end = _HEADER_END.search(start)
    magic, *lines = map(os.fsdecode, start[: end.start() if end else None].splitlines() or [b""])
    kept, listed = {}, []
    for index, line in enumerate(lines):
        name, _, value = line.partition(":")
        if (field := _SPELLINGS.get(name.lower().replace(" ", ""))) and not value.startswith("="):
            kept[field] = value.strip().lower() if field in _IN_ANY_CASE else value.strip()
            if field == "data file" and value.split()[:1] == ["LIST"]:
                listed = list(filter(None, lines[index + 1 :]))
                break
    for field in {"space directions", "space origin"} & set(kept):  # pynrrd takes no spaces within a vector
        kept[field] = " ".join(word.replace(" ", "") for word in re.findall(r"\(.*?\)|\S+", kept[field]))
    try:
        fields = nrrd.read_header([magic, *(f"{field}: {value}" for field, value in kept.items())])
        if absent := {"type", "dimension", "sizes", "encoding"} - set(fields):
            raise ValueError(f"its header has no {min(absent)}")
        for field in ("sizes", "kinds", "centers", "spacings", "axis mins", "axis maxs", "units", "space directions"):
            fields |= {field: fields[field].split()} if isinstance(fields.get(field), str) else {}
            if field in fields and len(fields[field]) != fields["dimension"]:
                raise ValueError(f"it has {fields['dimension']} axes, and {len(fields[field])} {field}")
        if fields["sizes"].min() < 1:
            raise ValueError("an axis has no length")
        words = fields.get("data file", "").split()
        is_pattern = len(words) in (4, 5) and "%" in words[0]
        names = numbered_files(words, 1 << 20) if is_pattern else listed or [fields["data file"]] if words else []
    except (nrrd.NRRDError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise damaged(path, "NRRD", error) from None
    return _Header(fields, [path.parent / name for name in names], end.end() if end else len(start))


def _voxels(path: Path, header: _Header) -> Array:
    """All the numbers, in the file's order."""
    import nrrd

    fields, files = header.fields, header.data_files or [path]
    encoding, total = fields["encoding"], math.prod(fields["sizes"].tolist())
    if encoding not in ("raw", "hex", *_TEXTS, *_INFLATERS) or fields["type"] == "block":
        raise VoxcError(f"{path} has {encoding} data of the type {fields['type']}, which voxc cannot read; convert it")
    layout = {key: fields[key] for key in ("type", "endian", "byte skip") if key in fields}
    layout |= {"dimension": 1, "sizes": np.array([total // len(files)])}
    layout["encoding"] = "ascii" if encoding in _TEXTS else "raw"
    parts = []
    for file in files:
        content = io.BytesIO(scan_bytes(file))
        content.seek(0 if header.data_files else header.length)
        try:
            if total % len(files):
                raise ValueError(f"its {total} voxels do not fill {len(files)} data files")
            for _ in range(min(fields.get("line skip", 0), _LONGEST_HEADER)):
                content.readline()
            parts.append(nrrd.read_data(layout, _decoded(content, encoding)))
        except (nrrd.NRRDError, ValueError, KeyError, OSError, OverflowError, zlib.error) as error:
            is_short = isinstance(error, nrrd.NRRDError) and "Size of the data" in str(error)
            raise damaged(file, "NRRD", "it has fewer voxels than its header says" if is_short else error) from None
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _decoded(content: io.BytesIO, encoding: str) -> io.BytesIO:
    if encoding == "raw":
        return content
    rest = content.read()
    if encoding in _TEXTS:
        return io.BytesIO(rest.replace(b",", b" "))
    if encoding == "hex":
        return io.BytesIO(bytes.fromhex("".join(rest.decode().split())))
    (signature, new_inflater), streams = _INFLATERS[encoding], list[bytes]()
    while not streams or rest.startswith(signature):  # parallel packers write several, and a line end may follow
        inflater = new_inflater()
        streams.append(inflater.decompress(rest))
        if not inflater.eof:
            raise ValueError("its compressed voxels end early")
        rest = inflater.unused_data
    return io.BytesIO(b"".join(streams))


def _spatial_axes(fields: Any) -> list[int]:
    """The axes that run through the patient. Where nothing tells, the first three do."""
    axes = list(range(fields["dimension"]))
    if (directions := _directions(fields)) is not None:
        return [axis for axis in axes if np.nan_to_num(directions[axis, :3]).any() or not directions[axis].any()]
    kinds, spacings = fields.get("kinds", ["none"] * len(axes)), fields.get("spacings", np.ones(len(axes)))
    axes = [axis for axis in axes if kinds[axis] in ("domain", "space", "time", "???", "none")]
    doubtful = [axis for axis in axes if kinds[axis] == "time"] or [axis for axis in axes if np.isnan(spacings[axis])]
    return [axis for axis in axes if axis not in doubtful] if len(axes) - len(doubtful) == 3 else axes[:3]


def _directions(fields: Any) -> Array | None:
    """A row for each axis, of NaN for one that has no direction."""
    rows = np.asarray(fields.get("space directions", np.nan), float)
    return rows if rows.ndim == 2 and not np.isnan(rows).all() else None


def _grid(path: Path, fields: Any, spatial: list[int], shape: tuple[int, ...]) -> Grid:
    """A space that is not a patient's keeps its coordinates, as in ITK, so that a result lies on its scan there."""
    steps, origin, is_known = np.zeros((3, len(spatial))), np.zeros(3), [True] * len(spatial)
    units = [fields["units"][axis] for axis in spatial] if "units" in fields else []
    field, to_lps = "units", None
    if (directions := _directions(fields)) is not None:
        steps[: directions.shape[1]] = directions[spatial, :3].T
        first = np.nan_to_num(fields.get("space origin", origin))[:3]
        origin[: len(first)] = first
        to_lps = _TO_LPS.get(re.sub("[^a-z]|time", "", fields.get("space", "")))
        field, units = ("space units", fields["space units"][:3]) if "space units" in fields else (field, units)
    else:
        for place, axis in enumerate(spatial):
            step, origin[place] = _along_axis(fields, axis)
            steps[place, place], is_known[place] = step or 1, bool(step)
    named = [unit for unit in units if unit.strip("? ")]
    sizes = [millimetres_in(unit) for unit in (*units, "", "", "")[:3]]
    is_foreign = any(millimetres_in(unit) is None for unit in named)
    usual = next(filter(None, sizes), 1)
    scale = np.multiply(to_lps or 1, [1 if is_foreign else size or usual for size in sizes])
    numbers = np.where(is_known, np.linalg.norm(steps, axis=0), np.nan)
    axes = completed(steps * scale[:, None]) + 0.0  # no negative zeros, as from ITK, so a result has the same bytes
    grid = Grid.from_lps(path, "NRRD", shape, axes, origin * scale, bool(to_lps))
    doubt = f"has the {field} {', '.join(named)}, which voxc does not know as lengths" if is_foreign else None
    return grid.stating(numbers, [known and not is_foreign for known in is_known], doubt)


def _along_axis(fields: Any, axis: int) -> tuple[float, float]:
    """The step, or 0, and the place of the first voxel, in a file that has no space."""
    step, low, high = (float(fields[key][axis]) if key in fields else np.nan for key in _ALONG_AXIS)
    is_node = "centers" in fields and fields["centers"][axis] == "node"
    if np.isnan(step):
        step = (high - low) / max(fields["sizes"][axis] - is_node, 1)
    step = step if math.isfinite(step) else 0
    return step, low + (0 if is_node else step / 2) if math.isfinite(low) else 0
