"""Writes the tables of calls that `targets/entry.h` turns into a library's entry functions.

No text of the model's goes into them.
"""

from collections.abc import Iterable, Sequence

from voxc_runtime._toolchain import DTYPES

from ..ir.program import KernelCode, Port, Program, Stage, Step
from ..ir.sizes import typical
from .link import support_source
from .memory import Address, MemoryPlan, OpenPlan, scratch_offsets
from .size_table import DESCRIPTION_BYTES, TENSOR_BYTES

EXPORTS = ("voxc_interface_version", "voxc_description", "voxc_prepare", "voxc_run")
OPEN_EXPORTS = (*EXPORTS, "voxc_describe", "voxc_description_bytes")
INDEX_EXPORTS = ("voxc_check_indices",)  # on a processor, only of a module that checks indices


def entry_source(program: Program, plan: MemoryPlan) -> str:
    adapters: dict[str, str] = {}
    prepare = _calls(program.prepare, plan.prepare, adapters)
    run = _calls(program.run, plan.open.run if plan.open else plan.run, adapters, plan.open)
    checks = "#define VOXC_INDEX_CHECKS\n" * bool(program.checks)
    return f"""\
{checks}{_with_open_sizes(plan.open) if plan.open else '#include "entry.h"'}

{"".join(adapters.values())}\
static const Program program = {{
    .copied_bytes = {plan.copied_bytes},
    .prepare_count = {len(prepare)},
    .prepare = {_table("Call", prepare)},
    .check_count = {len(program.checks)},
    .checks_offset = {plan.open.description_bytes if plan.open else 0},
    .run_count = {len(run)},
    .run = {_table("Call", run)},
    .trunk_count = {len(program.run) - (program.job.head.steps if program.job and program.job.head else 0)},
    .head_count = {len(plan.head)},
    .head = {_array("const Address", map(_address, (plan.open or plan).head))},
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


def _with_open_sizes(plan: OpenPlan) -> str:
    table = plan.table
    return f"""\
#define VOXC_OPEN_SIZES
#define VOXC_DESCRIPTION_BYTES {plan.description_bytes}
#include "entry.h"

{support_source("sizes.h")}
_Static_assert(sizeof(VoxcDescription) == {DESCRIPTION_BYTES} && sizeof(DLTensor) == {TENSOR_BYTES}, "the layout");

static const SizeTable size_table = {{
    .values_offset = {table.values_offset},
    .row_count = {len(table.rows)},
    .rows = {_table("Row", [f"{{{name}, {a}, {b}}} /* {at} */" for at, (name, a, b) in enumerate(table.rows)])},
    .ports = {_array("const int32_t", map(str, table.ports))},
    .arena = {plan.arena},
}};"""


def _calls(
    steps: Sequence[Step],
    addresses: Sequence[Sequence[Address]],
    adapters: dict[str, str],
    open_plan: OpenPlan | None = None,
) -> list[str]:
    """A row for each stage that has work. Adds what they call to `adapters`, by symbol."""
    rows = []
    for kernel, (step, arguments) in enumerate(zip(steps, addresses, strict=True)):
        places = _array("const Address", map(_address, arguments))
        for stage in step.code.stages:
            if stage.tasks:
                adapter = _adapter(stage, step.code, len(arguments))
                if adapters.setdefault(stage.symbol, adapter) != adapter:
                    raise AssertionError(f"{stage.symbol} is called with two different lists of arguments")
                tasks = open_plan.tasks[stage.tasks] if open_plan else stage.tasks
                role = f"{stage.role.upper()}, {len(step.reads + step.writes)}"
                rows.append(f"{{{kernel}, stage_{stage.symbol}, {tasks}, {len(arguments)}, {places}, {role}}}")
    return rows


def _adapter(stage: Stage, code: KernelCode, argument_count: int) -> str:
    """Gives a stage the one signature that the tables hold. The sizes end the arguments, and the context follows."""
    if not (stage.symbol.isascii() and stage.symbol.isidentifier()):
        raise AssertionError(f"{stage.symbol!r} is not a C identifier")
    first_size = argument_count - len(code.sizes)
    pointers = [f"arguments[{index}]" for index in (*range(first_size), *[argument_count] * code.takes_context)]
    pointers += [f"scratch + {offset}" for offset in scratch_offsets(stage)[:-1]]
    sizes = [f"(intptr_t)arguments[{index}]" for index in range(first_size, argument_count)]
    label = f"LABEL({stage.symbol})"
    return f"""\
int32_t kernel_{stage.symbol}(int64_t{", void *" * len(pointers)}{", int64_t" * len(sizes)}) {label};
static int32_t stage_{stage.symbol}(int64_t task, void *const *arguments, char *scratch) {{
    return kernel_{stage.symbol}({", ".join(["task", *pointers, *sizes])});
}}

"""


def _address(address: Address) -> str:
    area = f"PORTS + {address.port}" if address.area == "ports" else address.area.upper()
    return f"{{{area}, {address.offset}}}"


def _tensor(port: Port) -> str:
    view = typical(port.view)
    code, bits = DTYPES[view.dtype]
    shape, strides = (_array("int64_t", map(str, values)) for values in (view.shape, view.strides))
    return f"{{NULL, {{DEVICE, 0}}, {len(view.shape)}, {{{code}, {bits}, 1}}, {shape}, {strides}, 0}}"


def _array(element: str, values: Iterable[str]) -> str:
    listed = ", ".join(values)
    return f"({element}[]){{{listed}}}" if listed else "NULL"


def _table(element: str, rows: Sequence[str]) -> str:
    listed = "".join(f"        {row},\n" for row in rows)
    return f"(const {element}[]){{\n{listed}    }}" if rows else "NULL"
