"""Offers each operator's 2D form to TVM's partitioner, and puts what it accepts into the graph as compiled calls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from ..ir.graph import External, Graph, Node
from ..ir.program import KernelCode, Stage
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


def partition(graph: Graph, target: Target, library: Library, cc: str | None, dump: Path | None) -> dict[str, Any]:
    """Rewrites the graph, and gives what the manifest says of the result."""
    operators = find_operators(graph)
    names = {offer: f"offer{number}" for number, offer in enumerate(_offers(operators))}
    functions = {name: offer.function.with_attr("global_symbol", name) for offer, name in names.items()}

    refusals: dict[Any, str] = {}
    table = pattern_table(list(functions.values()), refusals)
    module = relax.transform.FuseOpsByPattern(table, bind_constants=False, annotate_codegen=True)(
        tvm.IRModule(functions)
    )
    if dump:
        (dump / "relax-partitioned.py").write_text(module.script(), encoding="utf-8")
    for operator in operators:
        offers = operator.draft.offers if operator.draft else []
        if left := [offer for offer in offers if not _is_one_external_call(module[names[offer]])]:
            operator.draft, operator.refusal = None, refusals[left[0].function.params[0]]

    if accepted := {offer: names[offer] for offer in _offers(operators)}:
        source, generated = _generate(module, accepted, library)
        if dump:
            (dump / "dpu.c").write_text(source, encoding="utf-8")
        object_code = compile_calls(source, sorted({each.routine for each in generated.values()}), library, target, cc)

    def nodes(operator: Operator) -> list[Node]:
        if not operator.draft:
            return operator.nodes
        flops = 2 * multiplications(operator.nodes[0]) // len(operator.draft.offers)

        def call(node: Node) -> Node:
            own = generated[node.operator]
            code = KernelCode(object_code, (Stage(own.symbol, 1, ()),), (), takes_context=library.is_shared)
            external = External(own.routine, None, device="dpu", code=code, flops=flops)
            return Node(external, [node.inputs[position] for position in own.arguments], node.outputs, node.name)

        return operator.draft.finished(call)

    graph.nodes = [node for operator in operators for node in nodes(operator)]
    return describe(operators, library)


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
