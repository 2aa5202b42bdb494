"""What a NIfTI header means, by nifti1.h. nibabel's own checks refuse some valid headers, and misread others."""

import io
import math
from typing import Any

import numpy as np

from .._arrays import Array, format_shape

QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_ROUNDING = 0.02  # what a unit quaternion's length can gain from being written with two decimals
_HALF_TURN = 1e-7  # if the square of its first part is below this, that part is 0
_ALIGNED, _LAST_CODE = 2, 5  # NIFTI_XFORM_ALIGNED_ANAT and NIFTI_XFORM_TEMPLATE_OTHER
_LINE_ENDS = [13, 10, 26, 10]  # in NIfTI-2's signature


class BadHeader(Exception):
    """Completes a sentence that starts with the file's name."""


def parse_header(content: bytes) -> Any:
    """Of either version and byte order. Extensions are never read, so a malformed one does no harm."""
    import nibabel

    kinds: list[Any] = [nibabel.Nifti2Header, nibabel.Nifti1Header]
    kind = next((kind for kind in kinds if kind.may_contain_header(content[:1024])), None)
    if kind is None and content[:4] in (b"\x5c\x01\0\0", b"\0\0\x01\x5c") and len(content) >= 348:
        raise BadHeader("is in the ANALYZE 7.5 format, which does not say how a scan lies; convert it to NIfTI")
    if kind is None:
        raise BadHeader("is not a NIfTI file, or is cut short; copy it again, or convert the scan to NIfTI")
    header = kind(content[: kind.sizeof_hdr], check=False)
    if "eol_check" in header and header["eol_check"].any() and list(header["eol_check"]) != _LINE_ENDS:
        raise BadHeader("had its line ends changed, as if it were text; copy it again in binary mode")
    if not 1 <= header["dim"][0] <= 7 or header["dim"][1] < 1:
        raise BadHeader(f"has dim = {header['dim'].tolist()}, which is no shape in either byte order; convert it again")
    return header


def read_voxels(header: Any, content: bytes, is_pair: bool) -> Array:
    """As (channels, X, Y, Z), and scaled. `content` is the whole .nii file, or the .img file of a pair."""
    from nibabel.arrayproxy import ArrayProxy

    stated, dtype = header["dim"][1 : header["dim"][0] + 1].tolist(), _stored_dtype(header)
    shape = [max(size, 1) for size in stated]
    first = 0 if is_pair else header.single_vox_offset
    start = max(int(np.nan_to_num(header["vox_offset"])), first)
    spare = len(content) - start - math.prod(shape) * dtype.itemsize

    # A file that is as long as its voxels need settles each of these doubts.
    if spare and shape != stated:
        raise BadHeader(f"has an axis with no length (dim gives {stated}), and its size does not tell; correct dim")
    if spare and header["bitpix"] not in (0, 8 * dtype.itemsize):
        raise BadHeader(f"has bitpix = {header['bitpix']}, but its datatype is {dtype.name}; correct the wrong one")
    if spare > 0 and start == first > 0 and 0 < _extension_bytes(header, content) <= spare:
        raise BadHeader(f"has an extension, but vox_offset = {header['vox_offset']} does not skip it; correct that")
    if spare < 0:
        raise BadHeader(
            f"is damaged or incomplete (it has fewer voxels than its header says: {format_shape(shape)} from byte "
            f"{start}); copy it again"
        )
    if sum(size > 1 for size in shape[3:]) + bool(dtype.names) > 1:
        raise BadHeader(f"is {format_shape(shape)}; give a 3D file, or a 4D one with its channels last")

    slope, intercept = (float(header[name]) if np.isfinite(header[name]) else 0 for name in ("scl_slope", "scl_inter"))
    scaling = (slope, intercept) if slope and not dtype.names else (1, 0)
    layout = (*(*shape, 1, 1)[:3], math.prod(shape[3:]))
    proxy: Any = ArrayProxy
    if scaling == (1, 0):  # with no copy
        data = np.require(np.ndarray(layout, dtype, content, start, order="F"), requirements="A")
    else:
        data = np.asarray(proxy(io.BytesIO(content), (layout, dtype, start, *scaling)))
    return np.stack([data[colour][..., 0] for colour in dtype.names]) if dtype.names else np.moveaxis(data, -1, 0)


def mend_geometry(header: Any) -> Array:
    """Afterwards nibabel finds the affine that the header means, here and in a result that copies its fields.

    Returns which axes had a spacing. The others now have 1.
    """
    header["dim"][1:] = header["dim"][1:].clip(1)
    for code in ("qform_code", "sform_code"):
        header[code] = _ALIGNED if header[code] > _LAST_CODE else max(header[code], 0)

    matrix = header.get_sform()
    has_sform = header["sform_code"] and np.isfinite(matrix).all() and np.linalg.matrix_rank(matrix[:3, :3]) == 3
    spacing, otherwise = np.abs(header["pixdim"][1:4]), np.linalg.norm(matrix[:3, :3], axis=0) if has_sform else 1
    has_pixdim: Array = np.isfinite(spacing) & (spacing > 0)
    header["pixdim"][1:4] = np.where(has_pixdim, spacing, otherwise)
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1

    length = math.hypot(*(header[part] for part in QUATERNION))
    if not length <= 1 + _ROUNDING:
        header["qform_code"], length = 0, math.inf
    if 1 - length * length < _HALF_TURN:
        for part in QUATERNION:
            header[part] = float(header[part]) / length if math.isfinite(length) else 0
    if header["qform_code"] and not has_sform:
        header["sform_code"] = 0
    return has_pixdim | bool(has_sform)


def _stored_dtype(header: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = header.get_data_dtype()
    except KeyError:
        dtype = np.dtype("V0")
    if not dtype.itemsize or dtype.name in ("float128", "complex256"):  # whose bits depend on the machine
        raise BadHeader(f"has datatype = {header['datatype']}, which voxc cannot read; convert the scan to float32")
    return dtype


def _extension_bytes(header: Any, content: bytes) -> int:
    """Of the first extension, or 0."""
    start = header.single_vox_offset
    size = int.from_bytes(content[start : start + 4], "little" if header.endianness == "<" else "big")
    return size if content[header.sizeof_hdr] else 0
