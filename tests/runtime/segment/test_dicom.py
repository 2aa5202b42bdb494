"""DICOM is read as its standard means it, and as scanners write it."""

import os
import shutil
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from scan_files import (
    OBLIQUE,
    STRAIGHT,
    VOXELS,
    assert_reads_as_the_scan,
    item,
    placed,
    read,
    read_back,
    refusal,
    save_dicom,
    save_enhanced,
    with_recipe,
)

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats.dicom import dicom_identity, holds_slices, is_multi_frame
from voxc_runtime._formats.volumes import files_of, read_volume


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rescaled(file, index):
    """As PET has it, with a slope for each slice."""
    file.RescaleSlope = slope = (1, 0.5, 0.25)[index % 3]
    file.set_pixel_data((file.pixel_array / slope).astype(np.uint16), "MONOCHROME2", 16)


def signed(file, _):
    file.set_pixel_data(file.pixel_array.astype(np.int16) - 1024, "MONOCHROME2", 16)
    del file.RescaleSlope, file.RescaleIntercept


def encoded(syntax, encode):
    def edit(file, _):
        file.set_pixel_data(file.pixel_array, "MONOCHROME2", 12)
        file.PixelData = pydicom.encaps.encapsulate([encode(file.pixel_array)], fragments_per_frame=2)
        file["PixelData"].VR, file.file_meta.TransferSyntaxUID = "OB", syntax

    return edit


def looked_up(file, _):
    table = np.random.default_rng(0).permutation(4000).astype("<u2")
    file.set_pixel_data((np.argsort(table)[file.pixel_array] - 2000).astype(np.int16), "MONOCHROME2", 16)
    file.ModalityLUTSequence = item(ModalityLUTType="HU")
    file.ModalityLUTSequence[0].add_new("LUTDescriptor", "SS", [4000, -2000, 16])
    file.ModalityLUTSequence[0].add_new("LUTData", "OW", table.tobytes())
    del file.RescaleSlope, file.RescaleIntercept


def overlaid(file, _):
    """Old scanners keep an overlay in the bits above the stored ones."""
    file.set_pixel_data(file.pixel_array | 0x8000, "MONOCHROME2", 16)
    file.BitsStored, file.HighBit = 12, 11


def every(**values):
    return lambda file, _: file.update(values)


def in_syntax(syntax):
    return lambda file, _: setattr(file.file_meta, "TransferSyntaxUID", syntax)


SERIES = {
    "shuffled": {},
    "MONOCHROME1": {"edit": every(PhotometricInterpretation="MONOCHROME1")},
    "no slice spacing": {"edit": every(SpacingBetweenSlices=0, SliceThickness=None)},
    "a slope of 0": {"edit": every(RescaleSlope=0)},
    "an intercept alone": {"edit": lambda file, _: delattr(file, "RescaleSlope")},
    "an overlay": {"edit": overlaid},
    "lossless JPEG": {
        "edit": encoded(uid.JPEGLosslessSV1, lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=12))
    },
    "JPEG-LS": {"edit": encoded(uid.JPEGLSLossless, imagecodecs.jpegls_encode)},
    "JPEG 2000": {"edit": encoded(uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k"))},
    "deflated": {"edit": in_syntax(uid.DeflatedExplicitVRLittleEndian)},
    "rescaled by slice": {"edit": rescaled},
    "rescaled MR": {"edit": rescaled, "kind": uid.MRImageStorage},
    "signed": {"edit": signed},
    "compressed": {"edit": lambda file, _: file.compress(uid.RLELossless)},
    "implicit": {"edit": in_syntax(uid.ImplicitVRLittleEndian)},
    "Latin-1": {"edit": lambda file, _: file.update({"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller"})},
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_as_scanners_write_it(name, capfd):
    paths = save_dicom(name, affine=OBLIQUE, **SERIES[name])
    assert_reads_as_the_scan(name)
    assert capfd.readouterr() == ("", "")
    content = paths[-1].read_bytes()
    for length in (140, 400, len(content) - 100, len(content) - 2):
        paths[-1].write_bytes(content[:length])
        assert paths[-1].name in refusal(name)


@pytest.mark.parametrize("is_packed", [False, True])
def test_threads_decode_the_frames_of_one_file(is_packed):
    def pack(file):
        if is_packed:
            file.compress(uid.RLELossless)

    save_enhanced("ct.dcm", save_dicom("parts")[::-1], pack)
    for source in ("ct.dcm", "parts"):
        np.testing.assert_array_equal(read_volume([Path(source)], "x", pytest.fail, threads=3)[0][0], VOXELS)


def test_values_past_16_bits_are_kept():
    save_dicom("ct", affine=OBLIQUE, edit=at(4, RescaleIntercept=40000 - 1024))
    assert_reads_as_the_scan("ct", VOXELS + 40000 * (np.arange(9) == 4))


def test_what_lies_beside_a_series_is_passed_over():
    paths = save_dicom("ct", affine=OBLIQUE)
    shutil.copy(paths[3], "ct/IM3 (copy).dcm"), shutil.copy(paths[4], "ct/._IM4")
    save_dicom("ct", VOXELS[..., :1], prefix="RS", kind=uid.RTStructureSetStorage)
    Path("ct/notes.txt").write_text("contrast"), Path("ct/LOCKFILE").touch()
    Path("ct/RS0").write_bytes(Path("ct/RS0").read_bytes()[:400])
    save_dicom(
        "ct",
        VOXELS[..., :1],
        prefix="dose",
        kind=uid.SecondaryCaptureImageStorage,
        edit=every(ImagePositionPatient=None),
    )
    save_dicom("ct", VOXELS[..., :2], prefix="topogram", edit=every(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    copies = {
        "again": {"SOPInstanceUID": "1.2.3", "StationName": "ARCHIVE"},
        "scout": {"ImageType": ["DERIVED", "SECONDARY", "LOCALIZER"], "RescaleIntercept": 0},
        "reference": {"ImageType": ["DERIVED", "SECONDARY", "MPR"], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
        "XX_0001": {"SOPClassUID": "1.3.46.670589.11.0.0.12.2"},
        "spectrum": {"SOPClassUID": uid.MRSpectroscopyStorage},
    }
    for name, values in copies.items():
        file = pydicom.dcmread(paths[2])
        file.update(values)
        file.compress(uid.RLELossless)
        if "SOPClassUID" in values:
            del file.PixelData
        file.save_as(f"ct/{name}", enforce_file_format=True)
    assert_reads_as_the_scan("ct")
    assert not {"notes.txt", "LOCKFILE", "._IM4"} & {path.name for path in files_of(Path("ct"))}


def test_a_tilted_gantry_keeps_its_places():
    sheared = STRAIGHT @ np.array([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    save_dicom("ct", affine=sheared)
    for output in ("y.nii", "y.nrrd", "y.mha"):
        with pytest.warns(UserWarning, match="sheared by 14.0 degrees"):
            segment(with_recipe(), "ct", output, orient="LPS")
        np.testing.assert_allclose(read_back(output)[1], sheared, atol=1e-4)
    assert read_back("y.nii")[2]["qform_code"] == 0


def at(place, **values):
    return lambda file, index: index == place and file.update(values)


def several_frames(file, index):
    if index == 2:
        file.set_pixel_data(np.stack([file.pixel_array] * 4), "MONOCHROME2", 16)


BAD_SERIES = {
    "are unevenly spaced": at(4, ImagePositionPatient=[-91.5, 120.25, -694]),
    "mm to one side": at(4, ImagePositionPatient=[-90, 120.25, -695]),
    "different slices at the same position": at(4, ImagePositionPatient=[-91.5, 120.25, -698]),
    "if it is a localizer": at(0, ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
    "another orientation or pixel spacing": at(8, PixelSpacing=[0.8, 1]),
    "has no Image Position (Patient)": at(4, ImagePositionPatient=None),
    "has no Pixel Spacing": at(4, PixelSpacing=None),
    "mosaic": at(4, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]),
    "does not place each of its 4 frames": several_frames,
}


@pytest.mark.parametrize("message", BAD_SERIES)
def test_a_series_that_is_no_volume_is_explained(message):
    save_dicom("ct", edit=BAD_SERIES[message])
    assert message in refusal("ct")


def test_missing_slices_and_several_series_are_explained():
    paths = save_dicom("ct")
    assert "give the folder that holds its series" in refusal(paths[0])
    paths[4].unlink(), paths[5].unlink()
    assert f"2 slice(s) are missing from ct: {paths[3].name} and {paths[6].name} are 9 mm apart, not 3" in refusal("ct")
    save_dicom("ct", VOXELS[..., :2], prefix="scout")
    assert "2 DICOM series ('IM series' in 7 file(s) such as IM0, 'scout series' in 2 file(s)" in refusal("ct")
    save_dicom("one", VOXELS[..., :1])
    assert "only one slice" in refusal("one")


@pytest.mark.parametrize("name", ["IM{}", "1.2.840.{}", "{}.dcm", "Z{}QF7K"])
def test_an_end_slice_that_is_cut_anywhere_is_noticed(name):
    paths = [path.rename(f"ct/{name.format(index + 2)}") for index, path in enumerate(save_dicom("ct", VOXELS[:2, :2]))]
    content = paths[-1].read_bytes()
    lengths = range(0, len(content), 3) if name == "IM{}" else (0, 64, 131)
    for left in (*(content[:length] for length in lengths), bytes(len(content))):
        paths[-1].write_bytes(left)
        with pytest.raises(VoxcError, match=f"{paths[-1].name} is (empty|damaged|incomplete)"):
            read("ct")


def test_a_table_may_stand_for_the_rescaling():
    save_dicom("ct", affine=OBLIQUE, edit=looked_up)
    assert_reads_as_the_scan("ct", VOXELS + 1024)


def test_a_table_of_packed_bytes_repeats_its_ends():
    table = np.arange(255, -1, -1, dtype=np.uint8)

    def edit(file, _):
        file.ModalityLUTSequence = item(ModalityLUTType="US")
        file.ModalityLUTSequence[0].add_new("LUTDescriptor", "US", [256, 900, 8])
        file.ModalityLUTSequence[0].add_new("LUTData", "OW", table.tobytes())

    save_dicom("ct", affine=OBLIQUE, edit=edit)
    assert_reads_as_the_scan("ct", table[(VOXELS + 1024 - 900).clip(0, 255)])


def test_signed_pixels_may_be_rescaled_to_unsigned():
    save_dicom(
        "mr",
        affine=OBLIQUE,
        edit=lambda *place: (signed(*place), every(RescaleSlope=1, RescaleIntercept=32768)(*place)),
    )
    assert_reads_as_the_scan("mr", VOXELS.astype(int) + 32768)


def test_lossy_jpeg_of_12_bits_is_read_in_silence(capfd):
    save_dicom("ct", edit=encoded(uid.JPEGExtended12Bit, lambda x: imagecodecs.jpeg8_encode(x, 100, bitspersample=12)))
    assert np.abs(read("ct")[0] - VOXELS).max() <= 2 and capfd.readouterr() == ("", "")


def test_colours_are_rgb_whatever_the_file_keeps():
    colours = np.zeros((3, 16, 8, 2), np.uint8) + np.array([200, 90, 30], np.uint8)[:, None, None, None]

    def in_colour(file, index):
        file.set_pixel_data(colours[..., index].T, "RGB", 8)
        file.PixelData = pydicom.encaps.encapsulate([imagecodecs.jpeg8_encode(colours[..., index].T.copy(), 100)])
        file["PixelData"].VR, file.file_meta.TransferSyntaxUID = "OB", uid.JPEGBaseline8Bit
        file.PhotometricInterpretation = "YBR_FULL_422"

    save_dicom("us", VOXELS[..., :2], edit=in_colour)
    assert np.abs(read("us")[0].astype(int) - colours).max() <= 2


def test_a_video_is_not_called_damaged():
    save_dicom("us", edit=encoded(uid.MPEG2MPML, bytes))
    assert "MPEG2" in refusal("us") and "damaged" not in refusal("us")


@pytest.mark.parametrize("degrees", [(0, 0, 0), (12, -7, 30)])
@pytest.mark.parametrize("step", [0.625, 1.25, 3.27])
def test_positions_may_be_rounded_to_a_tenth(degrees, step):
    def rounded(file, _):
        file.ImagePositionPatient = [f"{value:.1f}" for value in file.ImagePositionPatient]

    voxels, affine = np.tile(VOXELS[:3, :3], 4), placed(degrees, (1, 0.75, step))
    paths = save_dicom("ct", voxels, affine, rounded)
    found, grid = read("ct")
    np.testing.assert_array_equal(found[0], voxels)
    np.testing.assert_allclose(grid.spacing, (1, 0.75, step), rtol=1e-6)
    np.testing.assert_allclose(grid.affine, affine, atol=0.051)
    paths[20].unlink()
    assert "1 slice(s) are missing" in refusal("ct")


def save_heights(heights, thicknesses=None, numbers=None, lean=0):
    """Each voxel is 20 times its slice's height."""

    def edit(file, index):
        file.ImagePositionPatient = [0, lean * heights[index], heights[index]]
        file.SliceThickness = thicknesses and thicknesses[index]
        file.InstanceNumber = numbers and numbers[index]

    save_dicom("ct", np.zeros((3, 2, 1)) + 20 * np.array(heights), edit=edit)


@pytest.mark.filterwarnings("ignore:the slices of ct are sheared")
@pytest.mark.parametrize(
    ("heights", "thicknesses", "lean", "step"),
    [
        ([0, 2.5, 5, 7.5, 12.5, 17.5, 22.5], None, 0, 2.5),
        ([0, 2.5, 5, 10, 15], [2.5, 2.5, 2.5, 5, 5], 0, 2.5),
        ([0, 5, 10, 13.75, 16.25, 18.75, 21.25], [5] * 3 + [2.5] * 4, 0.25, 21.25 / 8),
        ([0, 3, 6, 7, 8, 9, 12, 15, 18], None, 0, 1),
        ([0, 1, 2, 3, 5, 8], [1] * 4 + [3] * 2, 0, 1),
        ([0, 2, 4, 6, 9, 12, 15], [3] * 7, 0, 15 / 8),
    ],
)
def test_slices_of_two_thicknesses_are_laid_on_an_even_grid(heights, thicknesses, lean, step):
    save_heights(heights, thicknesses, lean=lean)
    voxels, grid = read_volume([Path("ct")], "x", warnings.warn)
    places = grid.affine @ [[0] * grid.shape[2], [0] * grid.shape[2], range(grid.shape[2]), [1] * grid.shape[2]]
    np.testing.assert_allclose(places[2], np.arange(0, heights[-1] + 1e-6, step), atol=1e-6)
    np.testing.assert_allclose(-places[1], lean * places[2], atol=1e-6)
    np.testing.assert_allclose(voxels[0], np.broadcast_to(20 * places[2], grid.shape), atol=1e-3)


@pytest.mark.parametrize(
    ("heights", "thicknesses", "numbers"),
    [
        ([0, 2, 6], None, None),
        ([0, 4, 6, 8, 10], [2] * 5, None),
        ([0, 0.1, 0.2, 0.4, 0.5], None, None),
        ([0, 2, 4, 8, 12, 14, 16], None, None),
        ([0, 2, 4, 6, 10, 14], [2] * 6, None),
        ([0, 2, 4, 8, 12, 16, 20], None, [1, 2, 3, 5, 7, 9, 11]),
        ([0, 1, 2, 4, 5, 6, 9, 12, 15], [1] * 6 + [3] * 3, None),
        ([0, 1, 2, 3, 6, 9, 15, 18], [1] * 4 + [3] * 4, None),
        ([0, 1, 2, 3, 9, 12, 15], [1] * 4 + [3] * 3, None),
        ([0, 1, 2, 3, 6, 9, 15], [1] * 4 + [3] * 3, None),
        ([0, 1, 2, 3, 5, 10, 15], [1] * 5 + [5] * 2, None),
        ([0, 1, 2, 6, 9, 12], [1] * 3 + [3] * 3, [1, 2, 3, 5, 6, 7]),
    ],
)
def test_a_missing_slice_is_never_made_up(heights, thicknesses, numbers):
    save_heights(heights, thicknesses, numbers)
    assert "are missing" in refusal("ct")


@pytest.mark.parametrize("kind", [uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedPETImageStorage])
def test_an_enhanced_file_alone_or_in_a_folder(kind):
    def as_scanners_write_it(file):
        file.RescaleSlope, file.RescaleIntercept = 7, 7  # a group's own come first
        for index, group in enumerate(file.PerFrameFunctionalGroupsSequence):
            group.FrameContentSequence = item(StackID=str(1 + index // 5))
        file.compress(uid.RLELossless)

    paths = save_dicom("classic", affine=OBLIQUE, edit=rescaled)
    save_enhanced("mr/IM_0001", [paths[index] for index in (4, 8, 0, 1, 7, 2, 6, 3, 5)], as_scanners_write_it, kind)
    shutil.copy("mr/IM_0001", "mr/copy")
    assert_reads_as_the_scan("mr/IM_0001"), assert_reads_as_the_scan("mr")
    assert is_multi_frame(Path("mr/IM_0001")) and not is_multi_frame(paths[0]) and holds_slices(Path("mr"))
    assert dicom_identity(Path("mr")) == ("", pydicom.dcmread(paths[0]).SeriesInstanceUID)
    Path("cut.dcm").write_bytes(Path("mr/copy").read_bytes()[:-300])
    assert "incomplete" in refusal("cut.dcm")


def test_a_concatenation_needs_all_its_parts():
    paths = save_dicom("classic", affine=OBLIQUE)
    for part in range(3):
        values = {"ConcatenationUID": "1.2.3", "InConcatenationNumber": part + 1, "InConcatenationTotalNumber": 3}
        save_enhanced(f"ct/{part}.dcm", paths[3 * part : 3 * part + 3], lambda file, values=values: file.update(values))
    assert_reads_as_the_scan("ct")
    assert not is_multi_frame(Path("ct/0.dcm")) and "2 of them are missing" in refusal("ct/0.dcm")
    os.remove("ct/2.dcm")
    assert "1 of them are missing" in refusal("ct")


def test_an_enhanced_file_of_several_volumes_is_explained():
    paths, later = save_dicom("first"), save_dicom("later", -VOXELS)
    save_enhanced("times.dcm", paths + later)
    assert "times.dcm (frame 1) and times.dcm (frame 10) are different slices" in refusal("times.dcm")
    save_enhanced("stacks.dcm", paths + save_dicom("turned", affine=OBLIQUE))
    assert "several stacks" in refusal("stacks.dcm")
    save_enhanced("gap.dcm", paths[:4] + paths[5:])
    assert "1 slice(s) are missing" in refusal("gap.dcm")


def test_a_spect_steps_from_its_first_frame():
    def as_spect(file):
        del file.PerFrameFunctionalGroupsSequence, file.SharedFunctionalGroupsSequence
        file.ImageType, file.PixelSpacing = ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"], [0.75, 1]
        place = {"ImagePositionPatient": [-91.5, 120.25, -683], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        file.DetectorInformationSequence, file.SpacingBetweenSlices = item(**place), -3

    save_enhanced("nm.dcm", save_dicom("classic")[::-1], as_spect, uid.NuclearMedicineImageStorage)
    assert_reads_as_the_scan("nm.dcm", VOXELS + 1024, STRAIGHT)
