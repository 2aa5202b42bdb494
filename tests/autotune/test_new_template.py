"""A new template is one file and a line in its back end's listing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import voxc

TOY = """
from dataclasses import dataclass

from ....ir.kernel import Copy
from ....te_ops.operands import Operands
from ....te_ops.stages import ALWAYS
from ...template import Template
from ..steps.result import Result


@dataclass(frozen=True)
class Toy(Template):
    name = "toy"
    computes = Copy

    lanes: int

    @classmethod
    def objection(cls, kernel, target):
        return None if kernel.result.shape == (1, 1, 1, 1, 4096) else "it takes one row of 4096"

    @classmethod
    def precedence(cls, kernel, target):
        return 1

    @classmethod
    def space(cls, kernel, target):
        return {"lanes": (1, 2, 4, 8, 16)}

    @classmethod
    def default(cls, kernel, target):
        return cls(1)

    def schedule(self, kernel, target):
        operands, axes = Operands(kernel), {"vector": 4096 // self.lanes, "lane": self.lanes}

        def position(at):
            return 0, 0, 0, 0, at.vector * self.lanes + at.lane

        result = Result(operands, axes, lambda at: operands.read(position(at)), lambda at: (position(at), ALWAYS))
        nest = result.nest()
        nest.arrange(result.stage)
        return result.function(nest)
"""
PROGRAM = """
import json, pathlib, numpy as np, voxc

def kernel(**options):
    module, x = voxc.compile("tanh.toml", **options), np.linspace(-3, 3, 4096, dtype="float32")
    np.testing.assert_allclose(module(x), np.tanh(x), atol=1e-6)
    return module._manifest["kernels"][0]

pathlib.Path("tanh.toml").write_text('operator = "tanh"\\ninput = [4096]')
chosen = kernel()
voxc.tune("tanh.toml", "all.jsonl", trials=6, threads=1)
records = [json.loads(line) for line in open("all.jsonl")]
trial = next(own for own in records if own["template"] == "toy" and not own.get("default"))
pathlib.Path("one.jsonl").write_text(json.dumps(trial | {"gain": 2}))
print(json.dumps([chosen, records, trial, kernel(records="one.jsonl")]))
"""


def test_a_toy_template_is_chosen_tuned_and_recorded(tmp_path):
    templates = shutil.copytree(Path(voxc.__file__).parent, tmp_path / "voxc") / "schedules" / "cpu" / "templates"
    (templates / "toy.py").write_text(TOY)
    with (templates / "__init__.py").open("a") as listing:
        listing.write("from .toy import Toy\nTEMPLATES.append(Toy)\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    chosen, records, trial, recorded = json.loads(done.stdout.splitlines()[-1])
    assert (chosen["template"], chosen["knobs"], chosen["tuned"]) == ("toy", {"lanes": 1}, False)
    assert {own["template"] for own in records} == {"toy", "elementwise"}
    assert all("seconds" in own for own in records)
    assert (recorded["template"], recorded["knobs"], recorded["tuned"]) == ("toy", trial["knobs"], True)
