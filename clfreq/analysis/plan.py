"""A kernel's plan: how often each operation runs and which bytes it touches, as formulas of the launch.

parameters  [name, type, kind]; kind is scalar, bytes, buffer or local
scalars     the numbers passed by value, members of structures too: name, index, offset, extent (see Values.extents)
loops       each whose trip count is no constant: what that depends on, and a step for how often the loop is entered
steps       see Graph
counts      [step, operations]: a work-item does these operations as often as the step says
streams     for each buffer and direction, a few of its accesses; see _Access
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from clfreq.analysis.flow import Block, Instruction, Loop, Types, operand, split, type_of
from clfreq.analysis.formulas import Formula, Graph, number, total
from clfreq.analysis.members import Layouts, Member
from clfreq.analysis.operations import WAITS, pointers_of, total_of
from clfreq.analysis.types import GLOBAL_SIZE, IN_MEMORY, LOCAL_SIZE, SECTOR_BYTES, TOO_LONG
from clfreq.analysis.values import FORMATS, Values, joined

# A plan is evaluated for each new launch, so it is kept short. Past so many steps, these count as data.
STEPS_FOR_GUARDS, STEPS_FOR_LOOPS, STEPS_FOR_ADDRESSES = 120, 200, 280
ACCESSES_PER_STREAM = 4
MAX_MEMBERS = 1024  # of one argument
UNROLLED = 4  # iterations of a plain loop whose loads a GPU's compiler starts together
_SIZE_OF = dict.fromkeys(("global_size", "global_id", "num_groups", "group_id"), GLOBAL_SIZE)
_SIZE_OF |= dict.fromkeys(("local_size", "local_id"), LOCAL_SIZE)
_LOADS = ("load", "vload", "read_image")
_MANGLED_BYTES = {"c": 1, "h": 1, "s": 2, "t": 2, "Dh": 2, "l": 8, "m": 8, "d": 8}


class Planner:
    """For the kernels of one optimised module, given as text."""

    def __init__(self, module: str, layouts: Layouts) -> None:
        self._types, self._layouts = Types(module), layouts
        self._metadata = dict(re.findall(r'^(!\d+) = !\{(!".*)\}', module, re.M))

    def _strings(self, text: str, name: str) -> dict[int, str]:
        match = re.search(rf"!{name} (!\d+)", text)
        return dict(enumerate(re.findall(r'!"([^"]*)"', self._metadata.get(match[1], "") if match else "")))

    def plan(self, head: str, blocks: list[Block]) -> dict[str, Any]:
        """``head`` is the kernel's first line, from its first parameter on."""
        graph = Graph()
        names, types = self._strings(head, "kernel_arg_name"), self._strings(head, "kernel_arg_base_type")
        arguments, parameters, members = {}, [], list[tuple[int, Member]]()
        for index, part in enumerate(split(head)):
            name, kind, declared = names.get(index) or f"arg{index}", type_of(part), types.get(index, type_of(part))
            if kind in FORMATS and not declared.startswith("image"):
                code = FORMATS[kind].upper() if re.match("u(char|short|int|long)", declared) else FORMATS[kind]
                kind, value = "scalar", graph.leaf("argument", index, 0, code)
                members.append((index, Member(name, 0, code)))
            elif kind[0] == "<" or " byval(" in part:
                kind, value = "bytes", graph.leaf("bytes", index)
                members += [(index, each) for each in islice(self._layouts.members(name, declared), MAX_MEMBERS)]
            else:
                kind, value = "local" if "addrspace(3)" in part else "buffer", graph.leaf("buffer", index)
            arguments[operand(part)] = value
            parameters.append([name, declared, kind])
        unsigned = {(index, member.offset) for index, member in members if member.code.isupper()}
        walk = _Walk(Values(graph, self._types, blocks, arguments, unsigned))
        for block in blocks:
            walk.visit(block)
        plan: dict[str, Any] = {"counts": walk.counts(), "streams": walk.streams(), "loops": walk.loops()}
        scalars = _scalars(members, [name for name, *_ in parameters], graph, walk.values.extents)
        return plan | {"parameters": parameters, "scalars": scalars, "steps": graph.steps}


def _scalars(
    members: list[tuple[int, Member]], names: list[str], graph: Graph, extents: dict[tuple[int, int], int]
) -> list[dict[str, Any]]:
    """A member that the source does not name, as in a build's IR, goes by its offset."""
    places = {member.name: (index, member.offset) for index, member in members}
    for index, offset in sorted(graph.arguments - set(places.values())):
        places[f"{names[index]}@{offset}"] = index, offset
    return [
        {"name": name, "index": index, "offset": offset, "extent": extents.get((index, offset))}
        for name, (index, offset) in places.items()
    ]


def _load_depth(block: Block) -> int:
    """The longest chain of loads from global memory in which each needs the one before."""
    depths: dict[str, int] = {}
    for instruction in block.instructions:
        is_load = bool(instruction.counts.get("gl_access")) and instruction.action.startswith(_LOADS)
        if is_load or (depths and instruction.name and instruction.opcode != "phi"):
            depths[instruction.name] = is_load + max((depths.get(name, 0) for name in instruction.inputs), default=0)
    return max(depths.values(), default=0)


@dataclass
class _Access:
    """The loads or the stores of one block whose addresses differ by constants."""

    weight: Formula
    address: Formula
    passes: Formula  # how often outer loops come back to the same addresses
    sizes: dict[int, int] = field(default_factory=dict)  # by offset


class _Walk:
    """Follows a work-item through the blocks. A block's weight is how often the work-item runs it."""

    def __init__(self, values: Values) -> None:
        self.values, self._graph = values, values.graph
        self._arriving: dict[Block, Formula] = {}
        self._entering: dict[Loop, Formula] = {}
        self._trips: dict[Loop, Formula] = {}
        self._uncounted: dict[Loop, str] = {}  # and why
        self._counts: dict[Formula, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._streams: dict[tuple[int, bool], dict[tuple[Formula, Formula], _Access]] = defaultdict(dict)

    def visit(self, block: Block) -> None:
        weight = self._arriving.get(block, number(0 if block.predecessors else 1))
        if block.loops and (loop := block.loops[-1]).header is block:
            self._entering[loop] = weight
            has_room = len(self._graph.steps) < STEPS_FOR_LOOPS
            self._trips[loop] = self.values.enter(loop, has_room)
            if loop not in self.values.counted:
                self._uncounted[loop] = IN_MEMORY if has_room else TOO_LONG
            weight = self._times(weight, self._trips[loop])
        for name, count in total_of([block]).items():
            self._counts[weight][name] += count
        if waits := _load_depth(block):
            self._counts[weight][WAITS] += waits / UNROLLED if self._is_plain_loop(block) else waits
        for instruction in block.instructions:
            if instruction.counts.get("gl_access"):
                for address, size, writes in self._touched(instruction):
                    self._note(block, weight, address, size, writes)
        for successor, share in self._leaving(block, weight):
            self._arriving[successor] = self._arriving.get(successor, number(0)) + share

    def _is_plain_loop(self, block: Block) -> bool:
        """One counted block, with no store or barrier that the next iteration's loads would have to wait for."""
        if not block.loops or len(block.loops[-1].blocks) > 1 or block.loops[-1] not in self.values.counted:
            return False
        others = (each for each in block.instructions if not each.action.startswith(_LOADS))
        return not any(each.counts.get("gl_access") or "barrier" in each.action for each in others)

    def _times(self, weight: Formula, factor: Formula) -> Formula:
        if weight.terms and factor.terms and weight.constant:  # in one node, which a merge cancels
            product = self._graph.apply("mul", weight, factor)
        else:
            product = self._graph.product(weight, factor)
        for node, _ in product.terms:
            self._graph.keep(Formula(((node, 1),)))
        return product

    def _leaving(self, block: Block, weight: Formula) -> Iterator[tuple[Block, Formula]]:
        """A loop is left as often as it is entered: by its counted exit, or else by all alike."""
        inside = []
        for successor in block.successors:
            loop = next((loop for loop in block.loops if successor.name not in loop.blocks), None)
            if not loop:
                inside.append(successor)
            elif loop not in self.values.counted:
                yield successor, self._entering[loop] * (1 / len(loop.exits))
            elif self.values.counted[loop] is block:
                yield successor, self._entering[loop]
        last = block.instructions[-1]
        if len(inside) == 2 and last.opcode == "br":
            taken = self._times(weight, self._chance(last.operands[0]))
            yield from zip(inside, (taken, weight - taken), strict=True)
        elif last.opcode == "switch" and inside == block.successors and self._decided(self.values[last.operands[0]]):
            labels = [number(int(label)) for label in re.findall(r"i\d+ (-?\d+), label", last.text)]
            cases = [
                self._times(weight, self._graph.apply("eq", self.values[last.operands[0]], x)) for x in labels[:16]
            ]
            rest = (weight - total(cases)) * (1 / (len(inside) - len(cases)))
            yield from zip(inside, [rest, *cases] + [rest] * (len(labels) - len(cases)), strict=True)
        else:
            yield from ((successor, weight * (1 / len(inside))) for successor in inside)

    def _decided(self, value: Formula) -> bool:
        return value.known and len(self._graph.steps) < STEPS_FOR_GUARDS

    def _chance(self, condition: str, depth: int = 8) -> Formula:
        instruction = self.values.definitions.get(condition)
        if instruction and depth and (both := joined(instruction)):
            a, b = (self._chance(name, depth - 1) for name in both[1])
            return self._graph.product(a, b) if both[0] == "and" else a + b - self._graph.product(a, b)
        if instruction and depth and instruction.opcode == "xor" and instruction.operands[1] == "true":
            return number(1) - self._chance(instruction.operands[0], depth - 1)
        value = self.values[condition]
        return value if self._decided(value) else number(0.5)

    def _touched(self, instruction: Instruction) -> Iterator[tuple[Formula, int, bool]]:
        """Each address, its bytes, and whether it is written."""
        values, action, parts, names = self.values, instruction.action, instruction.parts, instruction.operands
        lanes = instruction.counts["gl_access"]
        pointers = [values[operand(part)] for part in pointers_of(instruction)]
        if action in ("load", "store"):
            kind = parts[0] if action == "load" else type_of(parts[0])
            yield pointers[-1], values.types.size(kind), action == "store"
        elif action.startswith(("vload", "vstore")):
            element = re.search(r"(Dh|[a-z])$", instruction.symbol)
            size = lanes * (2 if "half" in action else _MANGLED_BYTES.get(element[0] if element else "", 4))
            yield pointers[-1] + values[names[-2]] * size, size, action.startswith("vstore")
        elif "_image" in action:  # a pixel of four bytes for each work-item
            yield values[names[0]] + self._own_place() * 4, 4, action.startswith("write")
        elif action.startswith(("mem", "async")):
            size = int(values[names[2]].constant) if action.startswith("mem") else 4
            own = self._own_place() * 4 if action.startswith("async") else number(0)
            yield from ((pointer + own, max(size, 4), not index) for index, pointer in enumerate(pointers[:2]))
        elif pointers:  # an atomic operation
            yield from ((pointers[0], 4, writes) for writes in (False, True))

    def _own_place(self) -> Formula:
        leaf = self._graph.leaf
        return leaf("global_id", 0) + self._graph.product(leaf("global_id", 1), leaf("global_size", 0))

    def _note(self, block: Block, weight: Formula, address: Formula, size: int, writes: bool) -> None:
        buffer = address.only("buffer")
        if len(buffer.terms) != 1:  # a table in the program, or local memory
            return
        moving = Formula((address - buffer).terms)
        depths = [leaf[1] for leaf in moving.leaves if leaf[0] == "progress"]
        passes = number(1)
        for loop in block.loops[: min(depths, default=1) - 1]:
            passes = self._graph.product(passes, self._trips[loop])
        stream = self._streams[buffer.terms[0][0].inputs[0], writes]
        stream.setdefault((weight, moving), _Access(weight, moving, passes)).sizes[int(address.constant)] = size

    def counts(self) -> list[list[Any]]:
        by_step: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for weight, counts in self._counts.items():
            for terms, factor in ((), weight.constant), *((((node, 1),), factor) for node, factor in weight.terms):
                for name, count in counts.items() if factor else ():
                    by_step[self._graph.keep(Formula(terms, 0 if terms else 1))][name] += count * factor
        return [[step, dict(counts)] for step, counts in by_step.items()]

    def loops(self) -> list[dict[str, Any]]:
        loops: list[dict[str, Any]] = []
        for loop, trips in self._trips.items():
            if trips.terms or loop in self._uncounted:
                has_room = len(self._graph.steps) < STEPS_FOR_ADDRESSES
                entry = {
                    "entered": self._graph.keep(self._entering[loop] if has_room else number(1)),
                    "uncounted": self._uncounted.get(loop),
                    "sizes": sorted({_SIZE_OF[leaf[0]] for leaf in trips.leaves if leaf[0] in _SIZE_OF}),
                    "arguments": sorted(leaf[1:] for leaf in trips.leaves if leaf[0] == "argument"),
                }
                loops += [entry] * (entry not in loops)
        return loops

    def streams(self) -> list[dict[str, Any]]:
        """Of many accesses to a buffer the first and the last are kept, as they mostly lie at its two ends."""
        streams = []
        for (buffer, _), stream in self._streams.items():
            accesses, half = list(stream.values()), ACCESSES_PER_STREAM // 2
            half = half if len(self._streams) <= 6 else 1
            kept = accesses if len(accesses) <= 2 * half else accesses[:half] + accesses[-half:]
            streams.append({"buffer": buffer, "scale": len(accesses) / len(kept), "accesses": [*map(self._keep, kept)]})
        return streams

    def _keep(self, access: _Access) -> dict[str, Any]:
        graph, sizes = self._graph, access.sizes
        if len(graph.steps) >= STEPS_FOR_ADDRESSES:  # taken to be read once by each work-item
            access = _Access(number(1), self._own_place() * sum(sizes.values()), number(1))
        sectors = {offset // SECTOR_BYTES: max(size, SECTOR_BYTES) for offset, size in sizes.items()}
        return {
            "weight": graph.keep(access.weight),
            "address": graph.keep(access.address),
            "passes": graph.keep(access.passes),
            "gather": not access.address.known,
            "offsets": [min(sizes), max(offset + size for offset, size in sizes.items())],
            "bytes": sum(sizes.values()),
            "sector_bytes": sum(sectors.values()),
        }
