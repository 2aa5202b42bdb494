"""TIFF stacks and 2D pictures, in and out."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scan_files import VOXELS, read, read_back, refusal, save_nifti, with_recipe

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats.volumes import files_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


STACK = (VOXELS + 1024).astype(np.uint16)
GREY = (STACK[..., 0] // 8).astype(np.uint8)
COLOURS = (STACK[..., :3] // 8).astype(np.uint8)
FLAT = {"spacing": (1, 1), "reader": "NaturalImage2DIO", "file_ending": ".png"}


def page_by_page(name, pixels):
    for page in pixels:
        tifffile.imwrite(name, page, append=True)


STACKS = {
    "plain": tifffile.imwrite,
    "bare": lambda *both: tifffile.imwrite(*both, metadata=None),
    "LZW": lambda *both: tifffile.imwrite(*both, compression="lzw", byteorder=">", bigtiff=True),
    "ImageJ": lambda *both: tifffile.imwrite(*both, imagej=True, metadata={"axes": "ZYX"}),
    "ImageJ's default, which calls slices channels": lambda *both: tifffile.imwrite(*both, imagej=True),
    "OME": lambda *both: tifffile.imwrite(*both, ome=True, metadata={"axes": "ZYX"}),
    "page by page": page_by_page,
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_as_people_save_it_and_never_part_of_one(kind, capfd):
    STACKS[kind]("x.tif", STACK.T)
    np.testing.assert_array_equal(read("x.tif", 1)[0][0], STACK)
    content = Path("x.tif").read_bytes()
    for length in range(4, len(content), 97):
        Path("x.tif").write_bytes(content[:length])
        try:
            found = read("x.tif", 1)[0][0]
        except VoxcError as error:
            assert "incomplete" in str(error)
        else:
            np.testing.assert_array_equal(found, STACK)
    assert capfd.readouterr() == ("", "")


def test_three_planes_are_slices_or_colours_as_the_model_has_it():
    tifffile.imwrite("x.tif", COLOURS.T, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read("x.tif", 1)[0], COLOURS[None])
    np.testing.assert_array_equal(read("x.tif", 3)[0], np.moveaxis(COLOURS, -1, 0)[..., None])


def test_a_stacks_channels_and_its_spacing():
    both, microns = np.stack([STACK, STACK[::-1]]), {"PhysicalSizeX": 1, "PhysicalSizeY": 0.75, "PhysicalSizeZ": 3}
    tifffile.imwrite("a.ome.tif", both.transpose(0, 3, 2, 1), metadata={"axes": "CZYX", **microns})
    calibration = {"resolution": (1, 4 / 3), "metadata": {"axes": "ZCYX", "unit": "micron", "spacing": 3}}
    tifffile.imwrite("b_0000.TIFF", both.transpose(3, 0, 2, 1), imagej=True, **calibration)
    Path("b.json").write_text('{"spacing": [3, 0.75, 1]}', "utf-8-sig")
    for name in ("a.ome.tif", "b_0000.TIFF"):
        voxels, grid = read(name)
        np.testing.assert_array_equal(voxels, both)
        np.testing.assert_allclose(grid.spacing, (1e-3, 0.75e-3, 3e-3), rtol=1e-6)
    assert files_of(Path("b_0000.TIFF")) == [Path("b_0000.TIFF"), Path("b.json")]
    Path("b.json").write_text('{"spacing": [3, 0, 1]}')
    assert "b.json does not give the spacing" in refusal("b_0000.TIFF")


def test_a_stack_gives_a_stack_with_its_spacing():
    module = with_recipe(reader="Tiff3DIO", file_ending=".tif")
    tifffile.imwrite("x_0000.tif", VOXELS.T), save_nifti("x.nii")
    assert "gives no spacing" in refusal("x_0000.tif", module) and "CASE.json" in refusal("x_0000.tif", module)
    Path("x.json").write_text('{"spacing": [3, 0.75, 1]}')
    segment(module, "x_0000.tif", "y.tif"), segment(module, "x.nii", "y.nii")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), read_back("y.nii")[0].T, strict=True)
    np.testing.assert_allclose(read("y.tif")[1].spacing, (1, 0.75, 3), rtol=1e-6)
    segment(module, "x_0000.tif", "scores.tif", scores=True), segment(module, "x.nii", "scores.nii", scores=True)
    np.testing.assert_array_equal(read("scores.tif")[0], read("scores.nii")[0])
    assert "can hold one slice" in refusal("x_0000.tif", module, "y.png")


@pytest.mark.parametrize("ending", [".png", ".bmp", ".tif"])
def test_a_picture_gives_a_picture(ending):
    module = with_recipe(**FLAT)
    Image.fromarray(GREY.T).save(f"x{ending}", dpi=(300, 300)), save_nifti("x.nii", GREY[..., None])
    segment(module, f"x{ending}", f"y{ending}"), segment(module, "x.nii", "y.nii")
    np.testing.assert_array_equal(np.asarray(Image.open(f"y{ending}")), read_back("y.nii")[0][..., 0].T, strict=True)
    assert "gives no spacing" in refusal(f"x{ending}", module, "z.nii", report="v.csv")
    segment(module, f"x{ending}", "z.nii", report="v.csv", spacing=(0.5, 0.5, 4))
    np.testing.assert_array_equal(read_back("z.nii")[0], read_back("y.nii")[0])
    *_, count, volume = Path("v.csv").read_text("utf-8").splitlines()[1].split(",")
    assert float(volume) == pytest.approx(int(count) / 1000) and int(count)


def test_an_opaque_alpha_and_equal_colours_are_no_channels():
    for mode in ("RGB", "RGBA", "LA", "P"):
        Image.fromarray(GREY.T).convert(mode).save("x.png")
        np.testing.assert_array_equal(read("x.png", 1)[0], GREY[None, ..., None])
    Image.fromarray(COLOURS.transpose(1, 0, 2)).convert("RGBA").save("x.png")
    assert [len(read("x.png", channels)[0]) for channels in (3, 4)] == [3, 4]
    assert "has 3 channel(s), and the module takes 1" in refusal("x.png", with_recipe(**FLAT))


def test_a_damaged_picture_is_refused():
    Image.fromarray(GREY.T).save("x.png")
    content = Path("x.png").read_bytes()
    for left in (content[:20], content[:-40], content[:99] + bytes([content[99] ^ 1]) + content[100:]):
        Path("x.png").write_bytes(left)
        assert "damaged" in refusal("x.png", with_recipe(**FLAT))
