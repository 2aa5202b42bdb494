"""What lowering ends in: plain lists of kernel calls over buffers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy.typing as npt

from .scalar import Elementwise
from .sizes import OpenSizes
from .view import View

GIVEN_WEIGHTS = "given_weights"  # the name of a scheduled function's parameter for the weights before their packing
WIDE = "_wide"  # ends the name of a GPU's kernel that only sizes past 32 bits launch

# Each task of a stage that watches writes its byte of the kernel's first workspace: 1 to raise the alarm, or else 0.
# The stages that mend need be run only after an alarm.
Role = Literal["works", "watches", "mends"]


@dataclass(frozen=True)
class Stage:
    """One parallel loop of a kernel, as a C function that does one of its independent tasks:

        int symbol(int64_t task, reads..., writes..., workspaces..., scratch..., int64_t sizes...);

    The arguments in between are pointers. Workspaces and scratch are 64-byte aligned. The result is always 0.
    The tasks, and the bytes of workspaces and buffers, may be open sizes. Scratch never is.
    """

    symbol: str
    tasks: int
    scratch: tuple[int, ...]  # bytes of each buffer that is private to the thread
    role: Role = "works"


@dataclass(frozen=True)
class KernelCode:
    """A compiled kernel. Equal symbols mean equal code."""

    object_code: bytes
    stages: tuple[Stage, ...]  # run in order, each after the last has finished
    workspaces: tuple[int, ...]  # bytes of each buffer that the stages share
    takes_context: bool = False  # each stage then gets the caller's VoxcContext, after the workspaces
    sizes: tuple[int, ...] = ()  # the open sizes whose values each stage gets
    reads_given_weights: bool = False  # for a direct sum, after all else that it reads
    limited: tuple[int, ...] = ()  # the open sizes that it counts in 32 bits


@dataclass(eq=False)
class Buffer:
    size: int  # bytes
    data: npt.NDArray[Any] | None = None  # a constant's value, C-contiguous


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: int = 0  # bytes


@dataclass(frozen=True)
class Summary:
    """What `voxc inspect` and a profile say of a step."""

    name: str  # the model's own name for the node
    operator: str  # such as "conv 32>64 3x3x3 + add + relu"
    shape: tuple[int, ...]  # of the result
    template: str
    knobs: dict[str, Any]
    flops: int  # of the plain formula; 0 where there is no useful count
    tuned: bool = False  # the template and its knobs came from a record
    done_flops: int = 0  # in its product, as `Template.done_flops` counts them; at the typical sizes
    read_bytes: int = 0  # those that it must, each once; both are 0 for an accelerator's routine
    written_bytes: int = 0


@dataclass(frozen=True)
class Step:
    """Several steps may each write a part of one buffer. No step writes what it reads."""

    code: KernelCode
    reads: tuple[Pointer, ...]
    writes: tuple[Pointer, ...]
    summary: Summary


@dataclass(frozen=True)
class Port:
    """An array of the caller's. Its view is dense, planar or channels-last, and its buffer is no other port's."""

    name: str
    view: View
    buffer: Buffer


@dataclass(frozen=True)
class IndexCheck:
    """A step writes one int32 to the buffer, which is 0 unless the call must fail."""

    reason: str
    buffer: Buffer


@dataclass(frozen=True)
class Features:
    """What a head reads: a channels-last tensor, through a prologue whose operands vary at most with the channel."""

    channels: int
    dtype: str
    prologue: Elementwise
    steps: tuple[int, ...]  # of each operand, from one channel to the next


@dataclass(frozen=True)
class Head:
    """The last steps of a program that scores each voxel. The job's kernels can do their work instead."""

    features: Features
    reads: tuple[Pointer, ...]  # its matrix, the features, and the prologue's operands
    steps: int
    columns: int  # of the matrix
    sample_strides: tuple[int, ...]  # of the operands


@dataclass(frozen=True)
class JobKernel:
    name: str
    code: bytes
    types: tuple[str, ...]  # of its arguments, in C
    extents: tuple[int, ...]  # which of them are its grid's


@dataclass(frozen=True)
class Job:
    """The kernels that label a whole scan with a program."""

    kernels: tuple[JobKernel, ...]
    facts: dict[str, int]  # for the runtime
    head: Head | None


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    prepare: tuple[Step, ...]  # run once, at load: they read constants and write packed weights
    run: tuple[Step, ...]  # they may read constants and packed weights too
    sizes: OpenSizes = OpenSizes()  # with all that they must satisfy
    precision: str | None = None  # as a `Graph`'s
    checks: tuple[IndexCheck, ...] = ()
    job: Job | None = None

    @property
    def head_reads(self) -> tuple[Pointer, ...]:
        return self.job.head.reads if self.job and self.job.head else ()
