"""Offers each operator's 2D form to TVM's partitioner, and puts what it accepts into the graph as compiled calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from voxc_runtime._toolchain import Offloading

from ..ir.graph import External, Graph, Node, Tensor
from ..ir.program import KernelCode, Stage
from ..options import Options
from ..target import Target
from .codegen import routine_name
from .library import Library, compile_calls
from .offers import Offered
from .operators import Operator, find_operators
from .patterns import pattern_table
from .report import describe, multiplications


@dataclass(frozen=True)
class _Generated:
    routine: str
    symbol: str
    arguments: list[int]  # positions among the offer's inputs


def partition(graph: Graph, target: Target, library: Library, options: Options) -> tuple[Graph, Offloading]:
    """The new graph, and what the manifest says of it."""
    operators = find_operators(graph)
    names = {offer: f"offer{number}" for number, offer in enumerate(_offers(operators))}
    functions = {name: offer.function.with_attr("global_symbol", name) for offer, name in names.items()}

    refusals: dict[Any, str] = {}
    table = pattern_table(list(functions.values()), refusals)
    module = relax.transform.FuseOpsByPattern(table, bind_constants=False, annotate_codegen=True)(
        tvm.IRModule(functions)
    )
    options.write_dump("relax-partitioned.py", module.script)
    for operator in operators:
        offers = operator.draft.offers if operator.draft else []
        if left := [offer for offer in offers if not _is_one_external_call(module[names[offer]])]:
            operator.draft, operator.refusal = None, refusals[left[0].function.params[0]]

    if accepted := {offer: names[offer] for offer in _offers(operators)}:
        source, generated = _generate(module, accepted, library)
        options.write_dump("dpu.c", source)
        routines = sorted({each.routine for each in generated.values()})
        object_code = compile_calls(source, routines, library, target, options.cc)

    def nodes(operator: Operator) -> list[Node]:
        if not operator.draft:
            return operator.nodes
        flops = 2 * multiplications(operator.nodes[0]) // len(operator.draft.offers)

        def call(offer: Offered, inputs: Sequence[Tensor]) -> tuple[External, list[Tensor]]:
            own = generated[offer]
            code = KernelCode(object_code, (Stage(own.symbol, 1, ()),), (), takes_context=library.is_shared)
            return External(own.routine, "dpu", code, flops), [inputs[position] for position in own.arguments]

        return operator.draft.finished(call)

    return replace(graph, nodes=[node for own in operators for node in nodes(own)]), describe(operators, library)


def _offers(operators: list[Operator]) -> list[Offered]:
    return [offer for operator in operators if operator.draft for offer in operator.draft.offers]


def _calls(function: Any) -> list[Any]:
    values = (binding.value for block in function.body.blocks for binding in block.bindings)
    return [value for value in values if isinstance(value, tvm.ir.Call)]


def _is_one_external_call(function: Any) -> bool:
    return [isinstance(call.op, tvm.ir.GlobalVar) for call in _calls(function)] == [True]


def _generate(module: Any, accepted: dict[Offered, str], library: Library) -> tuple[str, dict[Offered, _Generated]]:
    callees = {name: _calls(module[name])[0].op for name in accepted.values()}
    kept = {module.get_global_var(name) for name in callees} | set(callees.values())
    module = tvm.IRModule({name: module[name] for name in kept})
    routines = {name: routine_name(module[callee]) for name, callee in callees.items()}
    module = relax.transform.RunCodegen({"dpu": {"bundled": library.is_shared}}, sorted(callees))(module)

    generated = {}
    for offer, name in accepted.items():
        (call,), positions = _calls(module[name]), {own: number for number, own in enumerate(module[name].params)}
        symbol, arguments = call.args
        generated[offer] = _Generated(routines[name], symbol.global_symbol, [positions[a] for a in arguments.fields])
    (source,) = module.attrs["external_mods"]
    return source.inspect_source(), generated
