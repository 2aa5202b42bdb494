"""Writes the tables of calls that `targets/entry.h` turns into a library's entry functions.

No text of the model's goes into them.
"""

from collections.abc import Iterable, Sequence

from voxc_runtime._toolchain import DTYPES

from ..ir.program import Port, Program, Stage, Step
from .memory import Address, MemoryPlan, scratch_offsets

EXPORTS = ("voxc_interface_version", "voxc_description", "voxc_prepare", "voxc_run")


def entry_source(program: Program, plan: MemoryPlan) -> str:
    adapters: dict[str, str] = {}
    prepare = _calls(program.prepare, plan.prepare, adapters)
    run = _calls(program.run, plan.run, adapters)
    return f"""\
#include "entry.h"

{"".join(adapters.values())}\
static const Program program = {{
    .copied_bytes = {plan.copied_bytes},
    .prepare_count = {len(prepare)},
    .prepare = {_table("Call", prepare)},
    .run_count = {len(run)},
    .run = {_table("Call", run)},
}};

const VoxcDescription voxc_description = {{
    .size = sizeof(VoxcDescription),
    .weights_bytes = {plan.weights_bytes},
    .prepare_bytes = {plan.prepare_bytes},
    .packed_bytes = {plan.packed_bytes},
    .arena_bytes = {plan.arena_bytes},
    .scratch_bytes = {plan.scratch_bytes},
    .kernel_count = {len(program.run)},
    .input_count = {len(program.inputs)},
    .output_count = {len(program.outputs)},
    .inputs = {_table("DLTensor", [_tensor(port) for port in program.inputs])},
    .outputs = {_table("DLTensor", [_tensor(port) for port in program.outputs])},
}};
"""


def _calls(steps: Sequence[Step], addresses: Sequence[Sequence[Address]], adapters: dict[str, str]) -> list[str]:
    """A row for each stage that has work. Adds what they call to `adapters`, by symbol."""
    rows = []
    for kernel, (step, arguments) in enumerate(zip(steps, addresses, strict=True)):
        places = _array("const Address", map(_address, arguments))
        for stage in step.code.stages:
            if stage.tasks:
                adapter = _adapter(stage, len(arguments) + step.code.takes_context)
                if adapters.setdefault(stage.symbol, adapter) != adapter:
                    raise AssertionError(f"{stage.symbol} is called with two different lists of arguments")
                rows.append(f"{{{kernel}, stage_{stage.symbol}, {stage.tasks}, {len(arguments)}, {places}}}")
    return rows


def _adapter(stage: Stage, argument_count: int) -> str:
    """Gives a stage the one signature that the tables hold."""
    if not (stage.symbol.isascii() and stage.symbol.isidentifier()):
        raise AssertionError(f"{stage.symbol!r} is not a C identifier")
    pointers = [f"arguments[{index}]" for index in range(argument_count)]
    pointers += [f"scratch + {offset}" for offset in scratch_offsets(stage)[:-1]]
    return f"""\
int32_t kernel_{stage.symbol}(int64_t{", void *" * len(pointers)}) __asm__("{stage.symbol}");
static int32_t stage_{stage.symbol}(int64_t task, void *const *arguments, char *scratch) {{
    return kernel_{stage.symbol}({", ".join(["task", *pointers])});
}}

"""


def _address(address: Address) -> str:
    area = f"PORTS + {address.port}" if address.area == "ports" else address.area.upper()
    return f"{{{area}, {address.offset}}}"


def _tensor(port: Port) -> str:
    view = port.view
    code, bits = DTYPES[view.dtype]
    shape, strides = (_array("int64_t", map(str, values)) for values in (view.shape, view.strides))
    return f"{{NULL, {{DEVICE, 0}}, {len(view.shape)}, {{{code}, {bits}, 1}}, {shape}, {strides}, 0}}"


def _array(element: str, values: Iterable[str]) -> str:
    listed = ", ".join(values)
    return f"({element}[]){{{listed}}}" if listed else "NULL"


def _table(element: str, rows: Sequence[str]) -> str:
    listed = "".join(f"        {row},\n" for row in rows)
    return f"(const {element}[]){{\n{listed}    }}" if rows else "NULL"
