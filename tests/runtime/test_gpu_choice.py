"""Finding a machine's GPUs, choosing among a file's code for them, and sharing a cohort, on the emulator."""

import nibabel
import numpy as np
import pytest
from command_line import voxc as command
from cuda_cases import cards, emulated, emulated_machine
from models import Net, assert_close, reference

import voxc
import voxc_runtime
from voxc.cli import demo
from voxc.systems import choose_targets
from voxc.target import gpu_target, load_target
from voxc_runtime import VoxcError
from voxc_runtime._cuda.gpus import Card, why_card_unfit

SHAPE = (1, 1, 4, 4, 6)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    net, path = Net(), tmp_path_factory.mktemp("mixed") / "m.voxc"
    model = net.model(net.conv(net.input(SHAPE), 3))
    with emulated():
        voxc.compile(model, target=["host", "cuda-sm86", "cuda-sm90"]).save(path)
    return path, net.feeds["x"], *reference(model, net.feeds).values()


def test_the_target_cuda_has_the_cards_own_facts():
    with emulated_machine(EMULATED_CAPABILITY=87):
        found = load_target("cuda")
        assert "GPU: the emulator" in command("targets").out
    assert (found.name, found.capability, found.multiprocessors, found.l2_bytes) == ("cuda-sm87", 87, 20, 4 << 20)
    assert (found.block_shared_bytes, found.memory_bytes_per_cycle) == (163 << 10, 128)
    with emulated_machine():
        assert [each.multiprocessors for each in choose_targets(["cuda-sm80", "cuda-sm90", "cuda"])] == [20, 108]
    assert gpu_target(Card("T4", 75)).tensor_multiply_adds_per_cycle == 0
    with pytest.raises(VoxcError, match="V100 has compute capability 7.0, and voxc needs 7.5"):
        gpu_target(Card("V100", 70))
    with emulated_machine(EMULATED_GPUS=0), pytest.raises(VoxcError, match="none was found.*cuda-sm80"):
        load_target("cuda")


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"EMULATED_CAPABILITY": 100}, "cuda-sm90"),
        ({"EMULATED_CAPABILITY": 89}, "cuda-sm86"),
        ({"EMULATED_CAPABILITY": 80}, "host"),
        ({"EMULATED_DRIVER": 12080}, "host"),
        ({"EMULATED_GPUS": 0}, "host"),
    ],
)
def test_the_best_code_that_fits_is_loaded(mixed, machine, expected):
    path, x, y = mixed
    with emulated_machine(**machine):
        module = voxc_runtime.load(path)
    assert module._manifest["target"] == load_target(expected).name
    assert_close(module(x), y)


def test_what_keeps_a_card_from_a_variant():
    variant = {"capability": 80, "shared_bytes": 120_000, "cuda_version": 12080}
    assert why_card_unfit(variant, Card("A100", 80, block_shared_bytes=166_912, cuda_version=12000)) is None
    assert "120,000 bytes of shared" in why_card_unfit(variant, Card("A10", 86, block_shared_bytes=101_376))
    assert "driver for CUDA 12.8, and this one is for 12.0" in why_card_unfit(
        variant, Card("H100", 90, cuda_version=12000)
    )


def test_code_for_8_0_fits_the_shared_memory_of_every_8_x():
    assert load_target("cuda-sm80").block_shared_bytes <= load_target("cuda-sm86").block_shared_bytes


def test_a_c_program_gets_the_processors_code_first(mixed, tmp_path):
    command("export", mixed[0], tmp_path)
    header = (tmp_path / "voxc_model.h").read_text()
    places = [header.index(f'"{name}"') for name in (load_target("host").name, "cuda-sm86", "cuda-sm90")]
    assert places == sorted(places)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_full", [False, True])
def test_gpus_share_a_cohort_and_a_full_one_is_left_out(mixed, tmp_path, is_full):
    (scans := tmp_path / "scans").mkdir()
    for number, voxels in enumerate(np.random.default_rng(0).standard_normal((5, 5, 6, 7), np.float32)):
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), scans / f"{number}.nii")
    with emulated_machine(EMULATED_GPUS=0):
        voxc_runtime.segment(mixed[0], scans, tmp_path / "processor")
    with emulated_machine(EMULATED_GPUS=3, EMULATED_FULL=2 if is_full else -1):
        cards().emulated_cards_used()
        said = command("segment", mixed[0], "-i", scans, "-o", tmp_path / "gpus")
    assert cards().emulated_cards_used() == (0b011 if is_full else 0b111)
    assert ("GPU 2 was left out: out of memory" in said.err) == is_full
    results = sorted((tmp_path / "processor").glob("*.nii*"))
    assert len(results) == said.out.count("Wrote") == 5
    for path in results:
        np.testing.assert_array_equal(nibabel.load(tmp_path / "gpus" / path.name).dataobj, nibabel.load(path).dataobj)


def test_the_demo_checks_a_card_in_each_precision(monkeypatch):
    monkeypatch.setattr(demo, "_SIDE", 4)
    monkeypatch.setattr("voxc.cli.timing._SECONDS", 0)
    with emulated_machine():
        said = command("demo", "--target", "cuda").out
    assert said.count("scores: ok") == said.count("scores from a CUDA graph: ok") == said.count("the emulator") == 3
    assert all(f"limit {limit}" in said for limit in (0.0001, 0.01, 0.08))
