"""The values of DICOM frames: decoded, and then rescaled or looked up as their files say.

This module is also a plugin for pydicom's decoders. The one that pydicom has for 12-bit and lossless JPEG is under the
GPL, so imagecodecs decodes JPEG, JPEG-LS and JPEG 2000 here.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._system.affinity import unpinned
from .dicom_files import CONVERT, Frame, parsing


def read_pixels(frames: Sequence[Frame], threads: int = 1) -> list[Array]:
    """The (channels, rows, columns) of each frame. The decoders and NumPy release the GIL, so threads share them."""
    order = sorted(range(len(frames)), key=lambda number: (frames[number].path, frames[number].index))
    files = [list(group) for _, group in itertools.groupby(map(frames.__getitem__, order), lambda frame: frame.path)]
    # The filter of warnings is set for all the threads, since they would undo each other's.
    with parsing(frames[0].path), unpinned(), ThreadPoolExecutor(threads, "voxc-decode") as pool:
        if len(files) == 1:
            planes = [_decode_file(files[0], pool.map)]
        else:
            planes = list(pool.map(lambda file: _decode_file(file, map), files))
    by_number = dict(zip(order, itertools.chain.from_iterable(planes)))
    return [by_number[number] for number in range(len(frames))]


def _decode_file(frames: Sequence[Frame], mapping: Callable[..., Iterable[Array]]) -> list[Array]:
    """Some frames of one file, in order. `mapping` is `map`, or a pool's."""
    import pydicom

    path = frames[0].path
    with parsing(path):
        dataset = pydicom.dcmread(path, force=True)
        decoder, wanted = _decoder_for(path, dataset), {frame.index or 0 for frame in frames}
        if len(frames) > 1 and decoder.is_encapsulated and _has_a_fragment_for_each_frame(dataset):
            decoded = list(mapping(lambda frame: decoder.as_array(dataset, index=frame.index)[0], frames))
        else:
            in_order = itertools.islice(decoder.iter_array(dataset), max(wanted) + 1)
            decoded = [stored for index, (stored, _) in enumerate(in_order) if index in wanted]
        if len(decoded) < len(frames):
            raise VoxcError(f"{path} is incomplete: it has fewer frames than it says; copy it again")
        return list(mapping(lambda stored, frame: _values(stored, dataset, frame), decoded, frames))


def _has_a_fragment_for_each_frame(dataset: Any) -> bool:
    """Then a frame is found without a search through those before it. The first item is the table of offsets."""
    from pydicom.encaps import parse_fragments

    return parse_fragments(dataset.PixelData)[0] == int(dataset.NumberOfFrames) + 1


def _decoder_for(path: Path, dataset: Any) -> Any:
    from pydicom import uid

    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    # ITK reads files that lack these, as old scanners' do.
    for keyword, value in {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}.items():
        setattr(dataset, keyword, dataset.get(keyword) or value)
    if dataset.SamplesPerPixel > 1:
        dataset.PlanarConfiguration = dataset.get("PlanarConfiguration") or 0
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return _decoder(syntax)
    except NotImplementedError:
        raise VoxcError(f"{path} has the transfer syntax {syntax.name}, which voxc cannot decode; {CONVERT}") from None


@functools.cache
def _decoder(syntax: Any) -> Any:
    from pydicom.pixels.decoders.base import Decoder, get_decoder

    if not is_available(syntax):
        return get_decoder(syntax)
    decoder = Decoder(syntax)  # not pydicom's shared one, which the user's program may have set up
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """pydicom asks a plugin this."""
    from pydicom import uid

    return syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)


def decode_frame(encoded: bytes, runner: Any) -> bytearray:
    """pydicom calls this for each frame, and then mends the signs and turns the colours to RGB."""
    import imagecodecs
    from pydicom import uid

    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(encoded)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(encoded)
    else:
        if b"\xff\xd9" not in encoded[encoded.rfind(b"\xff\xda") :]:  # libjpeg would paint the rest grey
            raise ValueError("its JPEG picture has no end")
        colours = "RGB" if runner.samples_per_pixel == 3 else None  # the same on both sides, so none are converted
        pixels = imagecodecs.jpeg_decode(encoded, colorspace=colours, outcolorspace=colours)
    if pixels.shape[:2] != (runner.rows, runner.columns):
        raise ValueError(f"its picture has the shape {pixels.shape}, and not its rows and columns")
    runner.set_option("planar_configuration", 0)
    return bytearray(np.ascontiguousarray(pixels, runner.pixel_dtype).data)  # it mends them in place


def _values(stored: Array, dataset: Any, frame: Frame) -> Array:
    """MONOCHROME1, like a window, says only how to show the values."""
    from pydicom.pixels.processing import apply_color_lut

    order: Any = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)
        colours = colours.view(colours.dtype.newbyteorder(order))  # pydicom has not swapped the tables' bytes
        stored = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)  # as any other colour picture has them
    if stored.ndim == 3:
        return np.moveaxis(stored, -1, 0)
    if dataset.get("ModalityLUTSequence"):
        return _looked_up(stored, dataset.ModalityLUTSequence[0], order)[np.newaxis]
    return _rescaled(stored, *frame.rescaling)[np.newaxis]


def _looked_up(stored: Array, item: Any, order: str) -> Array:
    """pydicom's own function fails on a table of packed bytes, and wraps around at the ends of 16 bits."""
    (count, first, _), entries = item.LUTDescriptor, item.LUTData
    count = count % 65536 or 65536
    first -= 65536 * (stored.dtype.kind == "i" and first > 32767)
    table: Array = np.frombuffer(entries, f"{order}u2") if isinstance(entries, bytes) else np.ravel(entries)
    table = table.astype("<u2").view(np.uint8 if len(table) == (count + 1) // 2 < count else "<u2")[:count]
    values: Array = table.take(stored.astype(np.int64) - first, mode="clip")
    return values


def _rescaled(stored: Array, slope: float, intercept: float) -> Array:
    """Whole numbers stay whole, in the narrowest type that holds them."""
    if (slope, intercept) == (1, 0):
        return stored
    if stored.dtype.kind != "f" and slope % 1 == intercept % 1 == 0:
        ends = [int(each) * int(slope) + int(intercept) for each in (stored.min(), stored.max())]
        for kind in (np.int16, np.int32):
            if np.iinfo(kind).min <= min(ends) and max(ends) <= np.iinfo(kind).max:
                factor, offset = np.array([int(slope) % 2**32, int(intercept) % 2**32]).astype(kind)
                whole: Array = stored.astype(kind) * factor + offset  # what wraps around on the way comes back
                return whole
    values: Array = stored.astype(np.float64) * slope + intercept
    return values.astype(np.float32)
