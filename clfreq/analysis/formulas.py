"""Formulas over a launch's arguments, sizes and ids, and the list of steps that computes them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Leaves that differ between work-items or iterations, and the one for whatever was read from memory.
IDS = ("global_id", "local_id", "group_id")
DATA = "data"


@dataclass(frozen=True, eq=False)
class Node:
    """A leaf, or an operation that is not linear. A Graph makes one object for each, so that equal ones cancel."""

    op: str
    inputs: tuple[Any, ...]  # an operation's formulas, or the numbers that tell leaves apart
    leaves: frozenset[tuple[Any, ...]]
    number: int


@dataclass(frozen=True)
class Formula:
    """A constant plus multiples of nodes."""

    terms: tuple[tuple[Node, float], ...] = ()
    constant: float = 0

    def __add__(self, other: Formula | float) -> Formula:
        if not isinstance(other, Formula):
            return Formula(self.terms, self.constant + other)
        factors = dict(self.terms)
        for node, factor in other.terms:
            factors[node] = factors.get(node, 0) + factor
        terms = sorted((term for term in factors.items() if abs(term[1]) > 1e-12), key=lambda term: term[0].number)
        return Formula(tuple(terms), self.constant + other.constant)

    def __mul__(self, by: float) -> Formula:
        return Formula(tuple((node, factor * by) for node, factor in self.terms if by), self.constant * by)

    def __sub__(self, other: Formula) -> Formula:
        return self + other * -1

    @property
    def leaves(self) -> frozenset[tuple[Any, ...]]:
        return frozenset().union(*(node.leaves for node, _ in self.terms))

    @property
    def known(self) -> bool:
        """Whether the launch alone decides it."""
        return (DATA,) not in self.leaves

    def only(self, op: str) -> Formula:
        return Formula(tuple(term for term in self.terms if term[0].op == op))


def number(value: float) -> Formula:
    return Formula((), value)


def total(formulas: Iterable[Formula]) -> Formula:
    return sum(formulas, Formula())


class Graph:
    """Makes formulas, and turns those that are kept into steps: ``[op, *earlier steps]`` or ``[leaf, *numbers]``."""

    def __init__(self) -> None:
        self.steps: list[list[Any]] = []
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._places: dict[object, int] = {}

    @property
    def arguments(self) -> set[tuple[int, int]]:
        """The index and offset of each that a formula has used."""
        return {key[1:3] for key in self._nodes if key[0] == "argument"}

    def _node(self, op: str, inputs: tuple[Any, ...], leaves: frozenset[tuple[Any, ...]]) -> Formula:
        node = self._nodes.setdefault((op, *inputs), Node(op, inputs, leaves, len(self._nodes)))
        return Formula(((node, 1),))

    def leaf(self, op: str, *which: object) -> Formula:
        return self._node(op, which, frozenset([(DATA,) if op == DATA else (op, *which)]))

    def apply(self, op: str, *inputs: Formula) -> Formula:
        return self._node(op, inputs, frozenset().union(*(formula.leaves for formula in inputs)))

    def product(self, a: Formula, b: Formula) -> Formula:
        if not a.terms or not b.terms:
            return b * a.constant if b.terms else a * b.constant
        factor = 1.0
        if len(a.terms) == 1 and not a.constant:  # so that x × y and 2x × y share a node
            a, factor = Formula(((a.terms[0][0], 1),)), a.terms[0][1]
        return self.apply("mul", Formula(a.terms), b) * factor + b * a.constant

    def keep(self, formula: Formula) -> int:
        """The place of the step that gives this formula's value."""
        if formula not in self._places:
            parts = [self._multiple(node, factor) for node, factor in formula.terms]
            if formula.constant or not parts:
                parts.append(self._step("number", formula.constant))
            place = parts[0]
            for part in parts[1:]:
                place = self._step("add", place, part)
            self._places[formula] = place
        return self._places[formula]

    def _multiple(self, node: Node, factor: float) -> int:
        if node.op == DATA:
            place = self._step(DATA)
        else:
            place = self._step(node.op, *(self.keep(x) if isinstance(x, Formula) else x for x in node.inputs))
        return place if factor == 1 else self._step("mul", place, self._step("number", factor))

    def _step(self, *step: object) -> int:
        if step not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(list(step))
        return self._places[step]
