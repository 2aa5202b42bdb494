"""One scan in each format. Nothing here uses SimpleITK or pynrrd, which voxc reads them with."""

import bz2
import gzip
import re
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation
from window_modules import noise, scorer

from voxc_runtime import Module, VoxcError, segment
from voxc_runtime._formats.volumes import read_volume
from voxc_runtime._toolchain import NNUNET_STEPS, Channel, Contents, Recipe, Resampling

VOXELS = np.round(200 * noise(0, (11, 17, 9))).astype(np.int16)
_MET_TYPES = {"int16": "SHORT", "int32": "INT", "float32": "FLOAT", "float64": "DOUBLE"}
LPS = np.diag([-1, -1, 1, 1])


def placed(degrees=(0, 0, 0), spacing=(1, 0.75, 3)):
    """An affine to RAS, whose axes are right-handed as a DICOM series' are."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = -91.5, 120.25, -707
    return LPS @ affine


STRAIGHT, OBLIQUE = placed(), placed((20, -35, 100))


def with_recipe(channels=1, **settings):
    """A tiny module that resamples as an nnU-Net does."""
    defaults = {
        "convention": "nnunet",
        "steps": NNUNET_STEPS,
        "axes": "zyx",
        "spacing": (2, 1.25, 1.25),
        "image_resampling": Resampling(3),
        "channels": [Channel(name, "ct", (-300, 300), 10, 150) for name in ("CT", "PET")[:channels]],
        "labels": [(0, "background"), (1, "liver"), (2, "vésicule")],
    }
    contents = scorer(channels=channels)._contents
    manifest = {**contents.manifest, "recipe": Recipe(**defaults | settings).to_json()}
    return Module(Contents.in_memory(manifest, {name: contents.read(name) for name in manifest["files"]}))


def save_nifti(name, voxels=VOXELS, affine=STRAIGHT):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), name)


def save_nrrd(name, voxels=VOXELS, affine=STRAIGHT, space="left-posterior-superior", newline="\n", **fields):
    """Channels come first."""
    matrix = (LPS @ affine if str(space).startswith("left") else affine)[:3].T.tolist()
    *axes, origin = ("({},{},{})".format(*vector) for vector in matrix)
    header = {
        "type": {"float32": "float", "float64": "double"}.get(voxels.dtype.name, voxels.dtype.name),
        "dimension": voxels.ndim,
        "space": space,
        "sizes": " ".join(map(str, voxels.shape)),
        "space directions": " ".join(["none"] * (voxels.ndim - 3) + axes),
        "kinds": "list " * (voxels.ndim - 3) + "domain domain domain",
        "endian": "little",
        "encoding": "gzip",
        "space origin": origin,
    } | {key.replace("_", " "): value for key, value in fields.items()}
    lines = ["NRRD0004", *(f"{key}: {value}" for key, value in header.items() if value is not None), "", ""]
    data = voxels.astype(voxels.dtype.newbyteorder(">" if header["endian"] == "big" else "<")).tobytes("F")
    encoded = {
        "gzip": gzip.compress,
        "bzip2": bz2.compress,
        "hex": lambda data: data.hex("\n", 35).encode(),
        "ascii": lambda _: " ".join(map(str, voxels.ravel("F"))).encode(),
    }.get(header["encoding"].lower(), bytes)(data)
    _write(name, newline.join(lines), encoded, "data file" in header)


def save_mha(name, voxels=VOXELS, affine=STRAIGHT):
    matrix, is_detached = (LPS @ affine)[:3], name.endswith(".mhd")
    spacing = np.linalg.norm(matrix[:, :3], axis=0)
    numbers = {
        "TransformMatrix": (matrix[:, :3] / spacing).T.ravel(),
        "Offset": matrix[:, 3],
        "ElementSpacing": spacing,
        "DimSize": voxels.shape,
    }
    lines = ["ObjectType = Image", "NDims = 3", "BinaryData = True", "BinaryDataByteOrderMSB = False"]
    lines += [f"{key} = {' '.join(map(str, values))}" for key, values in numbers.items()]
    lines += [
        f"ElementType = MET_{_MET_TYPES[voxels.dtype.name]}",
        f"ElementDataFile = {Path(name).stem + '.raw' if is_detached else 'LOCAL'}",
        "",
    ]
    _write(name, "\n".join(lines), voxels.tobytes("F"), is_detached)


def _write(name, header, data, is_detached):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(header.encode() + (b"" if is_detached else data))
    if is_detached:
        Path(name).with_suffix(".raw").write_bytes(data)


def save_dicom(folder, voxels=VOXELS, affine=STRAIGHT, edit=None, prefix="IM", kind=pydicom.uid.CTImageStorage):
    """Names and numbers are shuffled. Gives the files in the slices' order; `edit` takes each, and its index."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    matrix, series, paths = (LPS @ affine)[:3], pydicom.uid.generate_uid(), []
    spacing = np.linalg.norm(matrix[:, :3], axis=0)
    for index, number in enumerate(np.random.default_rng(0).permutation(voxels.shape[2]).tolist()):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID, file.SeriesDescription = kind, series, f"{prefix} series"
        file.Modality, file.InstanceNumber, file.SliceThickness = "CT", number + 1, 5
        file.ImagePositionPatient = [f"{value:.4f}" for value in matrix @ (0, 0, index, 1)]
        file.ImageOrientationPatient = [f"{value:.6f}" for value in (matrix[:, :2] / spacing[:2]).T.ravel()]
        file.PixelSpacing = [f"{value:.6f}" for value in spacing[1::-1]]
        file.RescaleIntercept, file.RescaleSlope = -1024, 1
        file.set_pixel_data((voxels[..., index].T + 1024).astype(np.uint16), "MONOCHROME2", 16)
        if edit:
            edit(file, index)
        paths.append(Path(folder, f"{prefix}{number}"))
        file.save_as(paths[-1], enforce_file_format=True)
    return paths


def item(**values):
    """A DICOM sequence of one item."""
    (dataset := pydicom.Dataset()).update(values)
    return [dataset]


def save_enhanced(name, slices, edit=None, kind=pydicom.uid.EnhancedCTImageStorage):
    """Joins classic files into one, with their frames in that order. A group that all frames share is shared."""
    files = [pydicom.dcmread(path) for path in slices]
    groups = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    file = pydicom.Dataset()
    file.SOPClassUID, file.SeriesInstanceUID, file.Modality = kind, files[0].SeriesInstanceUID, files[0].Modality
    file.set_pixel_data(np.stack([each.pixel_array for each in files]), "MONOCHROME2", files[0].BitsStored)
    file.SharedFunctionalGroupsSequence = item()
    file.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in files]
    for group, keywords in groups.items():
        items = [item(**{keyword: each.get(keyword) for keyword in keywords}) for each in files]
        is_shared = items.count(items[0]) == len(items)
        for holder, each in zip(file[f"{'Shared' if is_shared else 'PerFrame'}FunctionalGroupsSequence"], items):
            setattr(holder, group, each)
    if edit:
        edit(file)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(name, enforce_file_format=True)


def read(name, channels=None):
    return read_volume([Path(name)], "x", pytest.fail, channels)


def assert_reads_as_the_scan(name, voxels=VOXELS, affine=OBLIQUE):
    found, grid = read(name)
    np.testing.assert_array_equal(found, voxels.reshape(-1, *voxels.shape[-3:]))
    np.testing.assert_allclose(grid.affine, affine, atol=1e-4)
    assert grid.is_oriented


def refusal(name, module=None, output="y.nii", **options):
    with pytest.raises(VoxcError) as caught:
        segment(module or with_recipe(), name, output, **options)
    assert not Path(output).exists()
    return str(caught.value)


def read_back(name):
    """The voxels (X, Y, Z), the affine to RAS and the header's fields, of a result in any format."""
    if ".nii" in str(name):
        image = nibabel.load(name)
        return np.asarray(image.dataobj), image.affine, image.header
    content, affine = Path(name).read_bytes(), np.eye(4)
    if str(name).endswith(".nrrd"):
        header, _, data = content.partition(b"\n\n")
        fields = dict(re.findall(r"^([\w ]+):[ =](.*)$", header.decode(), re.MULTILINE))
        assert fields["space"] == "left-posterior-superior"
        affine[:3] = _numbers(fields["space directions"] + fields["space origin"]).reshape(4, 3).T
        shape, data = fields["sizes"], gzip.decompress(data)
        dtype = {"unsigned char": "u1", "float": "<f4"}[fields["type"]]
    else:
        header, _, data = content.partition(b"ElementDataFile = LOCAL\n")
        fields = dict(re.findall(r"^(\w+) = (.*)$", header.decode(), re.MULTILINE))
        affine[:3, :3] = _numbers(fields["TransformMatrix"]).reshape(3, 3).T * _numbers(fields["ElementSpacing"])
        affine[:3, 3] = _numbers(fields["Offset"])
        shape, data, dtype = fields["DimSize"], gzip.zlib.decompress(data), {"MET_UCHAR": "u1"}[fields["ElementType"]]
    return np.frombuffer(data, dtype).reshape(list(map(int, shape.split())), order="F"), LPS @ affine, fields


def _numbers(text):
    return np.array(re.findall(r"-?\d[\d.]*(?:e[-+]?\d+)?", text), float)
