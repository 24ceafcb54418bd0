"""The values of a kernel's instructions as formulas, and the trip counts of its loops."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from functools import partial

from clfreq.analysis.flow import Block, Instruction, Loop, Types, type_of
from clfreq.analysis.formulas import DATA, IDS, Formula, Graph, number
from clfreq.analysis.types import DEFAULT_TRIPS, PITCH

MAX_DEPTH = 40  # a value that takes a longer chain of instructions is as good as data
MAX_TERMS = 24  # and so is a longer sum, as a hash function's rounds make, each of which would copy it
FORMATS = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "half": "e", "float": "f", "double": "d"}
_SIZES = ("global_size", "local_size", "num_groups")
_COPIES = re.compile(r"[sz]ext|trunc|freeze|addrspacecast|ptrtoint|inttoptr|[su]itofp|fpext|fptrunc|convert_\D*$")
_OPERATIONS = {
    name: op
    for op, names in {
        "quotient": "sdiv udiv",
        "div": "fdiv",
        "rem": "srem urem",
        "min": "min smin umin fmin minnum",
        "max": "max smax umax fmax maxnum",
        "and": "and",
        "or": "or",
        "xor": "xor",
        "abs": "abs fabs",
        "floor": "floor fptosi fptoui",
        "ceil": "ceil",
        "sqrt": "sqrt",
    }.items()
    for name in names.split()
}
_UNARY = ("abs", "floor", "ceil", "sqrt")
_NEGATED = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}

Place = tuple[int, int]  # an argument's index, and an offset in it


def _literal(text: str) -> float | None:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"0x[0-9A-F]{1,16}", text):
        value: float = struct.unpack(">d", int(text, 16).to_bytes(8, "big"))[0]
        return value if math.isfinite(value) else None
    return float(text) if re.fullmatch(r"-?\d+\.\d+e[-+]\d+", text) else {"true": 1, "false": 0}.get(text)


def joined(instruction: Instruction) -> tuple[str, list[str]] | None:
    """Whether this is the "and" or the "or" of two conditions, and which."""
    operands = instruction.operands
    if instruction.opcode in ("and", "or") and instruction.parts[0].startswith("i1 "):
        return instruction.opcode, operands
    if instruction.opcode == "select" and operands[2] == "false":
        return "and", operands[:2]
    return ("or", operands[::2]) if instruction.opcode == "select" and operands[1] == "true" else None


class Values:
    """Of one kernel, with each loop at some iteration."""

    def __init__(
        self, graph: Graph, types: Types, blocks: list[Block], arguments: dict[str, Formula], unsigned: set[Place]
    ) -> None:
        self.graph, self.types, self._unsigned_members = graph, types, unsigned
        self.definitions = {i.name: i for block in blocks for i in block.instructions if i.name}
        self.extents: dict[Place, int] = {}  # arguments that bound an id, and in which dimension, or multiply one
        self.counted: dict[Loop, Block] = {}  # the block whose test decides a loop's trip count
        self._values = dict(arguments)
        self._variables: dict[str, Callable[[], Formula]] = {}  # of loops; most are never asked for
        self._depth = 0
        self._follow_copies(blocks[0])

    def _follow_copies(self, entry: Block) -> None:
        """A structure that is indexed, changed or passed on is first copied to private memory."""
        for instruction in entry.instructions:
            if instruction.action == "memcpy":
                target, source = instruction.operands[:2]
                if target in self.definitions and self[source].only("bytes").terms:
                    self._values[target] = self[source]

    def __getitem__(self, name: str) -> Formula:
        if name not in self._values:
            found, instruction = None, self.definitions.get(name)
            if (literal := _literal(name)) is not None:
                found = number(literal)
            elif instruction and self._depth < MAX_DEPTH:
                self._depth += 1
                self._values[name] = self.data(name)  # what a cycle finds
                found = self._variables[name]() if name in self._variables else self._compute(instruction)
                self._depth -= 1
                if found and len(found.terms) > MAX_TERMS:
                    found = found.only("buffer") + self.data(name)
            self._values[name] = found or self.data(name)
        return self._values[name]

    def data(self, name: str, bits: int = 31) -> Formula:
        return self.graph.leaf(DATA, name, self) * (1 << bits)

    def _compute(self, instruction: Instruction) -> Formula | None:
        action, parts = instruction.action, instruction.parts
        if action.startswith("get_"):
            which, dimension = action[4:].replace("enqueued_", ""), _literal((*instruction.operands, "")[0])
            if which in IDS + _SIZES and dimension in (0, 1, 2):
                return self.graph.leaf(which, dimension)
            return number(0) if which == "global_offset" else None
        if action in ("load", "extractelement"):
            return self._read(instruction)
        if action == "getelementptr":
            return self._address(instruction)
        if action == "phi":
            return self._either(instruction, [value for value, _ in instruction.incoming])
        if not parts or "<" in parts[0]:
            return None
        if action == "select":
            condition, a, b = (self[name] for name in instruction.operands)
            if not condition.known or a.only("buffer").terms:
                return self._either(instruction, instruction.operands[1:])
            return b + self.graph.product(condition, a - b)
        if _COPIES.match(action):
            return self[instruction.operands[0]] * (-1 if action == "sext" and parts[0].startswith("i1 ") else 1)
        return self._compare(instruction) if action in ("icmp", "fcmp") else self._arithmetic(instruction)

    def _read(self, instruction: Instruction) -> Formula:
        """Data, unless it is part of a vector or a structure that was passed by value."""
        if instruction.opcode == "load":
            kind, source = instruction.parts[0], self[instruction.operands[1]]
        else:
            kind = self.types.member(type_of(instruction.parts[0]), 0)[0]
            source = self[instruction.operands[0]] + self[instruction.operands[1]] * self.types.size(kind)
        if len(source.terms) == 1 and source.terms[0][0].op == "bytes":
            if kind in FORMATS:
                return self._member((source.terms[0][0].inputs[0], int(source.constant)), kind)
            if kind[0] == "<":  # a vector stands for its address
                return source
        return self.data(instruction.name, {"i8": 8, "i16": 16}.get(kind, 31))

    def _member(self, place: Place, kind: str) -> Formula:
        is_unsigned = kind[0] == "i" and place in self._unsigned_members
        return self.graph.leaf("argument", *place, FORMATS[kind].upper() if is_unsigned else FORMATS[kind])

    def _address(self, instruction: Instruction) -> Formula:
        kind, (_, base, *indices) = instruction.parts[0], instruction.operands
        address = self[base]
        for level, name in enumerate(indices):
            index, offset = self[name], None
            if level:
                kind, offset = self.types.member(kind, int(index.constant))
            address += index * self.types.size(kind) if offset is None else offset
        return address

    def _either(self, instruction: Instruction, names: list[str]) -> Formula | None:
        """One of several values. The least trivial stands for all: the others are mostly its limits."""
        choices = [self[name] for name in names]
        chosen = max(choices, key=lambda choice: (not choice.known, len(choice.leaves)))
        return chosen if chosen.terms and not instruction.text.startswith("i1 ") else None

    def _compare(self, instruction: Instruction) -> Formula | None:
        predicate, kind = instruction.parts[0].split()[:2]
        a, b = (self[name] for name in instruction.operands)
        if predicate[-2:] not in _NEGATED or not (a - b).known or (a - b).only("buffer").terms:
            return None
        self._note_extent(a, b)
        if instruction.opcode == "icmp" and predicate[0] == "u" and kind != "ptr":
            a, b = (self._unsigned(side, int(kind[1:])) for side in (a, b))
        return self.graph.apply(predicate[-2:], a, b)

    def _unsigned(self, value: Formula, bits: int) -> Formula:
        negative = value.constant < 0 or any(factor < 0 for _, factor in value.terms)
        return self.graph.apply("rem", value, number(2**bits)) if negative else value

    def _note_extent(self, a: Formula, b: Formula, multiplied: bool = False) -> None:
        for ids, bound in ((a.leaves, b.leaves), (b.leaves, a.leaves)):
            dimensions = [leaf[1] for leaf in ids if leaf[0] in ("global_id", "group_id")]
            for leaf in bound if dimensions else ():
                if leaf[0] == "argument" and self.extents.get(leaf[1:3], PITCH) == PITCH:
                    self.extents[leaf[1:3]] = PITCH if multiplied else min(dimensions)

    def _arithmetic(self, instruction: Instruction) -> Formula | None:
        action, graph = instruction.action, self.graph
        if action in ("add", "fadd", "sub", "fsub") or instruction.text.startswith("disjoint"):
            a, b = (self[name] for name in instruction.operands)
            return a - b if action.endswith("sub") else a + b
        if action in ("mul", "fmul", "mul24", "mad24", "fmuladd"):
            a, b, *addend = (self[name] for name in instruction.operands)
            self._note_extent(a, b, multiplied=True)
            hashing = any(abs(x.constant) > 2**24 and math.log2(abs(x.constant)) % 1 for x in (a, b))
            return None if hashing else sum(addend, graph.product(a, b))
        if action not in (*_OPERATIONS, "shl", "lshr", "ashr", "clamp"):
            return None
        a, *others = (self[name] for name in instruction.operands)
        if _OPERATIONS.get(action) in _UNARY:
            return graph.apply(_OPERATIONS[action], a) if a.known else None
        b = others[0]
        if action == "clamp":
            return graph.apply("min", graph.apply("max", a, b), others[1])
        if action in ("shl", "lshr", "ashr"):
            power = graph.apply("exp2", b) if b.terms else number(2 ** min(b.constant, 64))
            if action == "shl":
                return graph.product(a, power)
            if not a.known or not (b.terms or any(factor % power.constant for _, factor in a.terms)):
                return Formula((a * (1 / (power.constant or 1))).terms, a.constant // (power.constant or 1))
            return graph.apply("floor", graph.apply("div", a, power))
        if action == "xor" and b == number(-1):
            return number(-1) - a
        if action == "and" and not b.terms and b.constant >= 2**31 - 1 and not math.log2(b.constant + 1) % 1:
            return a  # how a cast to 32 bits and back is written
        if b.known and not a.known and action in ("and", "urem", "srem", "umin", "smin", "min") and b.constant >= -1:
            return graph.product(self.data(instruction.name, 0), b)
        if a.known and b.known:
            return graph.apply(_OPERATIONS[action], a, b)
        return max(a, b, key=lambda x: sum(abs(factor) for _, factor in x.terms)) + self.data(instruction.name, 0)

    def enter(self, loop: Loop, count: bool) -> Formula:
        """The loop's trip count. From here on, its variables have their values at some iteration."""
        phis = [i for i in loop.header.instructions if i.opcode == "phi"]
        starts = {phi.name: next(v for v, source in phi.incoming if source not in loop.blocks) for phi in phis}
        updates = {phi.name: next(v for v, source in phi.incoming if source in loop.blocks) for phi in phis}
        rounds = [_Iteration(self, loop, self, starts)]
        for _ in range(2):
            rounds.append(_Iteration(self, loop, rounds[-1], updates))
        ratios = {phi.name: ratio for phi in phis if (ratio := self._ratio(updates[phi.name]))}

        bounds = []
        for block, outside in loop.exits if count else ():
            branch = block.instructions[-1]
            if branch.opcode == "br" and block.loops[-1] is loop:
                for bound in self._bounds(branch.operands[0], outside is block.successors[1], rounds, ratios):
                    bounds.append(bound)
                    self.counted.setdefault(loop, block)
        trips = bounds[0] if bounds else number(DEFAULT_TRIPS)
        for bound in bounds[1:]:
            trips = self.graph.apply("min", trips, bound)

        done = self.graph.apply("floor", self.graph.product(self.graph.leaf("progress", len(loop.header.loops)), trips))
        for name in starts:
            self._values.pop(name, None)
            self._variables[name] = partial(self._variable, name, rounds, done, ratios.get(name))
        return trips

    def _variable(self, name: str, rounds: list[_Iteration], done: Formula, ratio: float | None) -> Formula:
        """Its value after ``done`` iterations, judged by the first three."""
        first, second, third = (at[name] for at in rounds)
        if ratio and first.known and second.known:
            scale = self.graph.apply("exp2", done * math.log2(ratio))
            return self.graph.apply("floor", self.graph.product(first, scale))
        if third - second == second - first:
            return first + self.graph.product(done, second - first)
        return first.only("buffer") + self.data(name)

    def _ratio(self, update: str) -> float | None:
        """By what an instruction multiplies or divides, where that is a constant."""
        instruction = self.definitions.get(update)
        if not instruction or instruction.opcode not in ("shl", "lshr", "ashr", "mul", "sdiv", "udiv"):
            return None
        by = _literal(instruction.operands[1]) or 0
        by = 2 ** min(by, 64) if "sh" in instruction.opcode else by
        return None if not 1 < by <= 1024 else by if instruction.opcode in ("shl", "mul") else 1 / by

    def _bounds(self, condition: str, stays: bool, rounds: list[_Iteration], ratios: dict[str, float]) -> list[Formula]:
        """The trip counts after which a condition is no longer ``stays``."""
        test = self.definitions.get(condition)
        if test and (both := joined(test)) and (both[0] == "and") == stays:
            return [bound for name in both[1] for bound in self._bounds(name, stays, rounds, ratios)]
        if not test or test.opcode not in ("icmp", "fcmp"):
            return []
        relation = test.parts[0].split()[0][-2:]
        relation = relation if stays else _NEGATED.get(relation, "")
        moving, limit = ([at[name] for at in rounds] for name in test.operands)
        if relation not in _NEGATED or relation == "eq":
            return []
        if moving[0] == moving[1]:
            moving, limit, relation = limit, moving, _MIRRORED[relation]
        gaps = [b - a for a, b in zip(moving, limit, strict=True)]
        step, graph = gaps[0] - gaps[1], self.graph
        if not (gaps[0].known and step.known) or step == number(0) or gaps[0].only("buffer").terms:
            return []
        self._note_extent(moving[0], limit[0])
        if ratio := next((ratios[name] for name in self._sources(test) if name in ratios), None):
            end = limit[0] + (relation == "le" if ratio > 1 else relation != "ge")
            distance = graph.apply("log2", graph.apply("div", end, moving[0]))
            return [graph.apply("trips_to" if ratio > 1 else "trips_past", distance, number(math.log2(ratio)))]
        inclusive = relation in ("le", "ge")
        if not gaps[0].terms and not step.terms:
            steps = gaps[0].constant / step.constant
            return [number(1 + max(0, math.floor(steps) + 1 if inclusive else math.ceil(steps)))]
        return [graph.apply("trips_past" if inclusive else "trips_to", gaps[0], step)]

    def _sources(self, instruction: Instruction, depth: int = 4) -> list[str]:
        """The phis from which a value is computed."""
        if instruction.opcode == "phi":
            return [instruction.name]
        earlier = [self.definitions[name] for name in instruction.operands if depth and name in self.definitions]
        return [name for source in earlier for name in self._sources(source, depth - 1)]


class _Iteration(Values):
    """The values in one given iteration of a loop."""

    def __init__(self, around: Values, loop: Loop, before: Values, sources: dict[str, str]) -> None:
        """Each of the loop's variables has the value that its source had ``before``."""
        variables = {name: partial(before.__getitem__, source) for name, source in sources.items()}
        vars(self).update(vars(around), _values={}, _variables=variables)
        self._around, self._loop = around, loop

    def __getitem__(self, name: str) -> Formula:
        instruction = self.definitions.get(name)
        if not instruction or instruction.block.name not in self._loop.blocks:
            return self._around[name]
        return super().__getitem__(name)
