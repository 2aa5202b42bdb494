from command_line import voxc
from torch import nn

from benchmarks import measure, networks, report, sizes


def compile_here(model, module_file, settings, more):
    """Four processes with an empty cache would take half a minute."""
    voxc("compile", model, "-o", module_file, *more)
    return 1.0


def test_an_open_module_is_compared_with_fixed_ones(monkeypatch):
    monkeypatch.setattr(sizes, "compile_seconds", compile_here)
    monkeypatch.setattr(measure, "PAUSE", 0)
    monkeypatch.setattr(measure, "TURN", 0)
    monkeypatch.setitem(networks.NETWORKS, "tiny", (lambda: nn.Conv3d(2, 3, 1), (1, 2, 3, 4, 5)))
    monkeypatch.setitem(sizes.VOLUMES, "tiny", sizes.Volumes((1, 4, 5), (5, 6, 6), (1, 1, 1)))
    result = sizes.benchmark_sizes("tiny", settings := measure.Settings(threads=1, rounds=1), 20)
    assert [each.volume for each in result.comparisons] == [(3, 4, 5), (1, 4, 5), (5, 6, 6)]
    assert result.new_sizes["sizes"] == 20
    assert report.open_sizes([result], settings, as_json=False).count("| tiny ") == 4
