"""Runs an ONNX model between protected pages, and says which kernels it became."""

from cases import runnable
from guarded import run_guarded
from models import assert_close, reference

from benchmarks.graphs import lower
from voxc.frontend.models import import_onnx


def checked(net, *outputs, expected=None, target="x86-avx2"):
    """The kernels, after a run between protected pages."""
    model, target = net.model(*outputs), runnable(target)
    program = lower(import_onnx(model), target)
    expected = expected or reference(model, net.feeds).values()
    for at_start in (False, True):
        for actual, wanted in zip(run_guarded(program, target, net.feeds.values(), at_start), expected, strict=True):
            assert_close(actual, wanted)
    return [step.summary.operator for step in program.run]
