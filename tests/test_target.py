import dataclasses
from importlib import resources

import pytest

from voxc import target as target_module
from voxc.ir.kernel import Applied, Kernel
from voxc.ir.operators import Convolution
from voxc.ir.scalar import Elementwise
from voxc.ir.view import View
from voxc.schedules.choice import choose
from voxc.systems import choose_targets, in_precision
from voxc.target import load_target, shipped_targets
from voxc_runtime import ArgumentError, VoxcError

AVX2 = resources.files("voxc.targets").joinpath("x86-avx2.toml").read_text(encoding="utf-8")


def pretend(monkeypatch, features, machine="x86_64"):
    monkeypatch.setattr(target_module, "cpu_features", lambda: frozenset(features))
    monkeypatch.setattr(target_module, "architecture", lambda: machine)


def with_line(key, line):
    return "\n".join(line if each.startswith(f"{key} =") else each for each in AVX2.splitlines())


def test_shipped_targets_load_by_name():
    shipped = {target.name: target for target in shipped_targets()}
    assert (shipped["x86-avx2"].vector_bytes, shipped["x86-avx2"].registers) == (32, 16)
    assert (shipped["x86-avx512"].vector_bytes, shipped["x86-avx512"].registers) == (64, 32)
    assert {load_target(name) for name in shipped} == set(shipped.values())


def test_host_is_the_widest_target_that_runs(monkeypatch):
    features = set(load_target("x86-avx512").features)
    pretend(monkeypatch, features)
    assert load_target("host").name == "x86-avx512"
    pretend(monkeypatch, features - {"avx512vl"})
    assert load_target("host").name == "x86-avx2"


def test_host_without_a_target_says_what_is_missing(monkeypatch):
    features = set(load_target("x86-avx2").features)
    pretend(monkeypatch, features - {"fma"})
    with pytest.raises(VoxcError, match="x86-avx2 needs fma"):
        load_target("host")
    pretend(monkeypatch, features, "riscv64")
    with pytest.raises(VoxcError, match="riscv64"):
        load_target("host")


@pytest.mark.parametrize(("more", "name"), [((), "arm64"), (load_target("neoverse-n1").features, "neoverse-n1")])
def test_host_on_arm(monkeypatch, more, name):
    pretend(monkeypatch, {"fp", "asimd", "crc32", *more}, "aarch64")
    assert load_target("host").name == load_target("dpu").host.name == name


def test_a_machine_without_a_target_can_still_cross_compile(monkeypatch):
    pretend(monkeypatch, (), "riscv64")
    assert {"arm64", "arm64-dpu"} <= {target.name for target in shipped_targets()}
    with pytest.raises(VoxcError, match="no shipped target runs on this riscv64"):
        load_target("dpu")


def test_a_dpu_names_its_host_relative_to_its_file(tmp_path):
    (tmp_path / "board.toml").write_text(f'kind = "cpu"\n{AVX2}')
    (tmp_path / "mine.toml").write_text('kind = "dpu"\ndescription = ""\nhost = "board.toml"')
    target = load_target(tmp_path / "mine.toml")
    assert (target.name, target.host.name, target.host.cpu) == ("mine", "board", "x86-64-v3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('kind = "gpu"', "'kind' must be 'cpu' or"),
        ('kind = "dpu"', "missing 'host'"),
        ('kind = "dpu"\nhost = "mine.toml"', "must name a processor"),
        ('kind = "dpu"\nhost = "arm"', "no target 'arm'"),
        ('kind = "dpu"\nhost = "arm64"\nregisters = 32', "'registers' is unknown"),
    ],
)
def test_a_wrong_accelerator_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(f'description = ""\n{text}')
    with pytest.raises(VoxcError, match=message):
        load_target(tmp_path / "mine.toml")


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ArgumentError, match=r"no target 'avx2'.*host.*x86-avx2"):
        load_target("avx2")


@pytest.mark.parametrize("content", [AVX2.encode(), AVX2.replace("\n", "\r\n").encode("utf-8-sig")], ids=["lf", "bom"])
@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_a_file_is_named_by_its_stem(tmp_path, content, kind):
    path = tmp_path / "my box.TOML"
    path.write_bytes(content)
    assert load_target(kind(path)) == dataclasses.replace(load_target("x86-avx2"), name="my box")


@pytest.mark.parametrize(
    ("key", "line", "message"),
    [
        ("registers", "", "missing 'registers'"),
        ("registers", "regsiters = 16", "'regsiters' is unknown: write 'registers'"),
        ("registers", 'registers = 16\nname = "x"', "'name' is unknown: remove it"),
        ("registers", 'registers = "16"', "'registers' must be a whole number"),
        ("registers", "registers = 16.0", "'registers' must be a whole number"),
        ("registers", "registers = ", "not valid TOML"),
        ("l3_bytes_per_cycle", "l3_bytes_per_cycle = true", "must be a whole number"),
        ("memory_bytes_per_cycle", "memory_bytes_per_cycle = 0", "from 1 to"),
        ("vector_bytes", "vector_bytes = 256", "from 16 to 64, not 256"),
        ("vector_bytes", "vector_bytes = 48", "a power of two"),
        ("l1_bytes", "l1_bytes = 32", "'l1_bytes' must be"),
        ("l3_bytes", "l3_bytes = 65536", "caches must grow"),
        ("features", 'features = "avx2"', "a list of names"),
        ("features", 'features = ["avx2 fma"]', "a list of names"),
        ("registers", "registers = 16\nmasked_loads = 0", "true or false"),
        ("prices.loads", "prices.laods = 1", "'prices' must be a table of numbers from 0.01 to 100 for multiply_adds"),
        ("prices.loads", "prices.loads = 0", "'prices' must be a table"),
        ("prices.loads", "prices.loads = nan", "'prices' must be a table"),
        ("prices.loads", "prices.loads = true", "'prices' must be a table"),
        ("cpu", 'cpu = ""', "'cpu' must be one word"),
        ("description", "description = 3", "text in quotes"),
    ],
)
def test_a_wrong_fact_is_named(tmp_path, key, line, message):
    path = tmp_path / "mine.toml"
    path.write_text(with_line(key, line))
    with pytest.raises(VoxcError, match=f"mine.toml.*{message}"):
        load_target(path)


def test_a_price_steers_the_default_and_one_that_is_left_out_is_nominal(tmp_path):
    facts = "\n".join(line for line in AVX2.splitlines() if not line.startswith("prices"))
    c = Convolution(batch=1, channels=32, filters=32, volume=(32, 32, 32), kernel=(3, 3, 3))
    kernel = Kernel(c, *(View.channels_last(shape, "float32") for shape in (c.input_shape, c.output_shape)))
    names = []
    for prices in ("", "[prices]\nforward = 100\ninverse = 100"):
        (tmp_path / "mine.toml").write_text(f"{facts}\n{prices}")
        target = load_target(tmp_path / "mine.toml")
        assert target.prices.copies == 1
        names.append(choose(kernel, target, "auto").name)
    assert ("winograd" in names[0], names[1]) == (True, "direct")


def test_an_unreadable_file_is_explained(tmp_path):
    path = tmp_path / "mine.toml"
    with pytest.raises(VoxcError, match="No such file"):
        load_target(path)
    path.write_text(AVX2, encoding="utf-16")
    with pytest.raises(VoxcError, match="save it as UTF-8"):
        load_target(path)


@pytest.mark.parametrize(
    "layer",
    [
        {"channels": 128, "filters": 128, "volume": (128, 128, 128), "stride": (2, 2, 2)},
        {"channels": 54, "filters": 54, "groups": 54, "volume": (16, 224, 224), "stride": (1, 2, 2)},
    ],
)
def test_a_slow_last_cache_gives_these_strided_layers_smaller_tasks(layer):
    c = Convolution(batch=1, kernel=(3, 3, 3), before=(1, 1, 1), after=(1, 1, 1), **layer)
    views = (View.channels_last(shape, "float32") for shape in (c.input_shape, c.output_shape))
    kernel = Kernel(c, *views, prologue=Applied(Elementwise.of("relu")))  # with none, a depthwise layer needs no slab
    slow = load_target("x86-avx512")
    fast = dataclasses.replace(slow, prefetch_hides_l3=True)
    held = {target: choose(kernel, target, "auto").estimate(kernel, target).task_bytes for target in (slow, fast)}
    assert held[slow] < held[fast] / 2


ZEN_4 = set(load_target("x86-avx512").in_bfloat16[0].features)


def names(target, precision="bfloat16", system=None):
    return [(each.name, each.bfloat16_dot) for each in in_precision(choose_targets(target, system)[0], precision)]


def test_a_named_target_has_a_variant_with_dot_products_before_its_own():
    assert names("x86-avx512") == [("x86-avx512-bf16", "vdpbf16ps"), ("x86-avx512", None)]
    assert names("neoverse-n1") == [("neoverse-n1-bf16", "bfmmla"), ("neoverse-n1", None)]
    assert names("x86-avx512", "float32") == names("x86-avx512", "float16") == [("x86-avx512", None)]
    assert names("x86-avx2") == [("x86-avx2", None)]
    assert names("arm64", system="macos") == [("arm64", None)]
    (windows,) = choose_targets("x86-avx512", "windows")
    assert {each.triple for each in in_precision(windows, "bfloat16")} == {windows.triple}


def test_host_has_dot_products_only_where_they_are_fast(monkeypatch):
    pretend(monkeypatch, ZEN_4)
    assert names("host") == [("x86-avx512-bf16", "vdpbf16ps")]
    pretend(monkeypatch, ZEN_4 - {"sse4a"})  # a Xeon
    assert names("host") == [("x86-avx512", None)]


def test_host_takes_a_newer_processors_prices_and_keeps_its_name_and_features(monkeypatch):
    shipped = load_target("x86-avx512")
    pretend(monkeypatch, ZEN_4)
    host = load_target("host")
    assert (host.name, host.features, host.bfloat16_dot) == (shipped.name, shipped.features, None)
    assert host.prices == shipped.in_bfloat16[0].prices != shipped.prices


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('features = ["avx512_bf16"]', "'newer' must be a table with 'features' and 'bfloat16_dot'"),
        ('features = ["amx"]\nbfloat16_dot = "amx"', "'bfloat16_dot' must be 'vdpbf16ps' or"),
        ('features = ["bf16"]\nbfloat16_dot = "bfmmla"', "bfmmla is an instruction of aarch64"),
    ],
)
def test_a_wrong_table_for_a_newer_processor_is_refused(tmp_path, table, message):
    (file := tmp_path / "mine.toml").write_text(f"{AVX2}\n[newer]\n{table}\n")
    with pytest.raises(VoxcError, match=message):
        load_target(file)
