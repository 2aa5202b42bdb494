"""What a folder of cases holds, and what is measured on it.

A case is a network, or one pass of a layer, in one precision. A job is one side's turn at a case.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxc_runtime._files import whole_file

Case = dict[str, Any]
Outcome = dict[str, Any] | str  # the text says why there is no result

CASES = "cases.json"
NETWORK = "network"  # in place of a layer's pass
EMULATOR = "the emulator"  # as its device names itself
VOXC, TF32 = "voxc", "TF32"


class Job(NamedTuple):
    case: int
    side: str  # voxc, or PyTorch's precision
    compiled: bool = False  # by torch.compile

    def file(self, folder: Path) -> Path:
        return folder / f"outcome-{self.case}-{self.side}-{self.compiled}.json"

    def write(self, folder: Path, outcome: Outcome) -> None:
        with whole_file(self.file(folder)) as file:
            file.write(json.dumps(outcome).encode())


def label(case: Case) -> str:
    return f"{case['name']} {case['pass']} {case['precision']}"


def peers_of(case: Case) -> list[str]:
    return [case["precision"], *[TF32] * (case["precision"] == "float32")]


def jobs_of(cases: Sequence[Case], compiles: bool) -> list[Job]:
    """torch.compile takes the longest, so it comes last, where a time limit costs the least."""
    jobs = [Job(number, side) for number, case in enumerate(cases) for side in (VOXC, *peers_of(case))]
    return jobs + [job._replace(compiled=True) for job in jobs if compiles and job.side != VOXC]
