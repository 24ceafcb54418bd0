"""A module's text as functions, a function's as blocks, instructions and loops, and the sizes of LLVM's types."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

_NAME = r'(?:"[^"]*"|[-\w.$]+)'
_INSTRUCTION = re.compile(rf"  (?:(%{_NAME}) = )?(?:\w*tail )?(\w+) ?(.*)")
_FLAGS = re.compile(
    r"(?:(?:nuw|nsw|nusw|exact|disjoint|nneg|samesign|inbounds|volatile|atomic|weak"
    r"|fast|nnan|ninf|nsz|arcp|contract|afn|reassoc) )*"
)
_SYMBOL = re.compile(rf"@({_NAME})\(")
_FUNCTION = re.compile(r'^define [^@]*@("[^"]+"|[^(]+)\((.*\n(?:[^}\n].*\n|\n)*)', re.M)
_PUNCTUATION = re.compile(r'"[^"]*"|[][(){}<>,]')
_SCALAR_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8}


def functions_in(module: str) -> dict[str, str]:
    """The text of each function that a module defines, from its first parameter on."""
    return {match[1].strip('"'): match[2] for match in _FUNCTION.finditer(module)}


def callees(function: str) -> list[str]:
    """One name for each call."""
    return [name.strip('"') for name in _SYMBOL.findall(function)]


def plain_name(symbol: str) -> str:
    """``_Z10native_sinf`` is ``sin``, and ``llvm.fmuladd.f32`` is ``fmuladd``."""
    if match := re.match(r"_Z(\d+)", symbol):
        return re.sub("^(native|half)_", "", symbol[match.end() :][: int(match[1])])
    return symbol.split(".")[1] if symbol.startswith("llvm.") else ""


def split(text: str) -> list[str]:
    """At the commas outside brackets, up to a closing bracket that the text did not open."""
    parts, depth, start, end = [], 0, 0, len(text)
    for match in _PUNCTUATION.finditer(text):
        if match[0] == "," and not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
        depth += (match[0] in "[({<") - (match[0] in "])}>")
        if depth < 0:
            end = match.start()
            break
    return [part for part in (*parts, text[start:end].strip()) if part]


def operand(part: str) -> str:
    """``i32 noundef %n`` is ``%n``, and ``i32 %n to i64`` is too."""
    return part.partition(" to ")[0].rpartition(" ")[2]


def type_of(part: str) -> str:
    """The type with which an operand starts."""
    return part[: part.index(">") + 1] if part[0] == "<" else part.partition(" ")[0]


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    text: str
    block: Block
    counts: Mapping[str, int] = field(default_factory=dict)  # of its operations, once they have been counted

    @cached_property
    def parts(self) -> list[str]:
        """The operands with their types; of a call, the arguments."""
        if self.opcode == "call":
            return split(_SYMBOL.split(self.text, maxsplit=1)[-1])
        return [part for part in split(_FLAGS.sub("", self.text, count=1)) if not part.startswith(("!", "align "))]

    @cached_property
    def operands(self) -> list[str]:
        return [operand(part) for part in self.parts]

    @cached_property
    def symbol(self) -> str:
        match = _SYMBOL.search(self.text) if self.opcode == "call" else None
        return match[1].strip('"') if match else ""

    @cached_property
    def action(self) -> str:
        """The opcode, or the built-in function that is called."""
        return plain_name(self.symbol) if self.opcode == "call" else self.opcode

    @property
    def inputs(self) -> list[str]:
        """The names of all values and blocks that it mentions."""
        return re.findall(rf"%{_NAME}", self.text)

    @cached_property
    def incoming(self) -> list[tuple[str, str]]:
        """Of a phi: each value, and the block that it comes from."""
        return re.findall(rf"\[ (.*?), (%{_NAME}) \]", self.text)


@dataclass(eq=False)
class Block:
    name: str
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    predecessors: list[Block] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)  # those around it, the outermost first


@dataclass(eq=False)
class Loop:
    header: Block
    blocks: dict[str, Block]

    @cached_property
    def exits(self) -> list[tuple[Block, Block]]:
        return [(b, to) for b in self.blocks.values() for to in b.successors if to.name not in self.blocks]


def read_blocks(text: str) -> list[Block]:
    """Each block after all that lead to it, loops aside."""
    body = re.sub(r"\n(    |  \])", " ", text[text.index("{\n") + 2 :])  # a switch takes several lines
    blocks = [Block("")]
    for line in body.splitlines():
        if match := _INSTRUCTION.match(line):
            blocks[-1].instructions.append(Instruction(match[1], match[2], match[3], blocks[-1]))
        elif match := re.match(rf"({_NAME}):", line):
            blocks.append(Block(f"%{match[1]}"))
    blocks = [block for block in blocks if block.instructions]
    named = {block.name: block for block in blocks}
    for block in blocks:
        block.successors = [named[name] for name in re.findall(rf"label (%{_NAME})", block.instructions[-1].text)]
    ordered = _reverse_postorder(blocks[0])
    for block in ordered:
        for successor in block.successors:
            successor.predecessors.append(block)
    _find_loops(ordered)
    return ordered


def _reverse_postorder(entry: Block) -> list[Block]:
    finished, seen, path = [], {entry}, [(entry, iter(entry.successors))]
    while path:
        block = next((block for block in path[-1][1] if block not in seen), None)
        if block:
            seen.add(block)
            path.append((block, iter(block.successors)))
        else:
            finished.append(path.pop()[0])
    return finished[::-1]


def _find_loops(ordered: list[Block]) -> None:
    """A loop is a block to which an edge leads back, and the blocks on the way to that edge."""
    place = {block: index for index, block in enumerate(ordered)}
    for header in ordered:
        waiting = [block for block in header.predecessors if place[block] >= place[header]]
        if not waiting:
            continue
        loop = Loop(header, {header.name: header})
        while waiting:
            block = waiting.pop()
            if block.name not in loop.blocks and place[block] > place[header]:
                loop.blocks[block.name] = block
                waiting += block.predecessors
        for block in loop.blocks.values():
            block.loops.append(loop)


class Types:
    """Sizes and offsets in bytes, with everything aligned naturally, as OpenCL does."""

    def __init__(self, module: str) -> None:
        self._named = dict(re.findall(rf"^(%{_NAME}) = type (.*)", module, re.M))

    def size(self, name: str) -> int:
        return self._layout(name)[0]

    def member(self, name: str, index: int) -> tuple[str, int | None]:
        """A member's type and offset. An array's has no offset: it is the index times its size."""
        name = self._named.get(name, name)
        if match := re.fullmatch(r"[<[]\d+ x (.*)[]>]", name):
            return match[1], None
        return self._layout(name)[2][index]

    def _layout(self, name: str) -> tuple[int, int, list[tuple[str, int | None]]]:
        name = self._named.get(name, name)
        if match := re.fullmatch(r"([<[])(\d+) x (.*)[]>]", name):
            (size, alignment, _), count = self._layout(match[3]), int(match[2])
            if match[1] == "[":
                return size * count, alignment, []
            size *= 4 if count == 3 else count
            return size, size, []
        if "{" in name:
            end, widest, members = 0, 1, list[tuple[str, int | None]]()
            for member in split(name.partition("{")[2]):
                size, alignment, _ = self._layout(member)
                alignment = 1 if name[0] == "<" else alignment
                end += -end % alignment
                members.append((member, end))
                end, widest = end + size, max(widest, alignment)
            return end + -end % widest, widest, members
        size = (int(name[1:]) + 7) // 8 if re.fullmatch(r"i\d+", name) else _SCALAR_BYTES.get(name, 8)
        return size, size, []
