"""The work of one launch: a kernel's plan, evaluated for a sample of work-items and iterations."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clfreq.analysis import steps
from clfreq.analysis.formulas import IDS
from clfreq.analysis.operations import FLOATING, FP64, FUSED, MORE, MORE_FP32, MORE_FP64, MORE_INT, MORE_SF, WAITS
from clfreq.analysis.sample import Grid
from clfreq.analysis.steps import Evaluated, Plan
from clfreq.analysis.types import DEFAULT_TRIPS, GLOBAL_SIZE, LOCAL_SIZE, PITCH, Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES, shares
from clfreq.system.files import MB

DEFAULT_GLOBAL = ((1 << 20,), (1024, 1024), (128, 128, 64))  # by the dimensions that the kernel uses
DEFAULT_LOCAL = ((256,), (16, 16), (8, 8, 4))
# More than any GPU's cache holds, and about as many work-items as a large one runs at a time.
CACHE_BYTES, RESIDENT_ITEMS = 64 * MB, 1 << 18
NAMES_LISTED = 24  # of a kernel's arguments, in an error


class Description(NamedTuple):
    shares: dict[str, float]  # the ten, weighted by trip counts
    fp64_share: float  # of the floating-point operations among those
    work: dict[str, float]  # the launch's totals


@dataclass(frozen=True)
class _Launch:
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    guessed_sizes: dict[str, float]  # those of the two that were not given
    argument: Callable[[int, int, str], float | None]  # by index, offset and struct format
    buffer_bytes: Mapping[int, int]

    def given(self, index: int, offset: int, code: str) -> float | None:
        value = self.argument(index, offset, code)
        return float(value) if value is not None and math.isfinite(value) else None


def _scalar(plan: Plan, index: int, offset: int) -> dict[str, Any]:
    scalars: list[dict[str, Any]] = plan["scalars"]
    return next(each for each in scalars if (each["index"], each["offset"]) == (index, offset))


def _argument(plan: Plan, launch: _Launch, index: int, offset: int, code: str) -> float:
    if (value := launch.given(index, offset, code)) is not None:
        return value
    if code in "efd":
        return 1.0
    extent = _scalar(plan, index, offset)["extent"]
    if extent == PITCH:
        extent = 0 if len(launch.global_size) > 1 else None
    return float(DEFAULT_TRIPS if extent is None else (*launch.global_size, 1, 1)[extent])


def _evaluate(plan: Plan, launch: _Launch) -> Evaluated:
    sizes, local = (*launch.global_size, 1, 1)[:3], (*launch.local_size, 1, 1)[:3]
    return steps.evaluate(plan, Grid(sizes, local, local), functools.partial(_argument, plan, launch))


def _dram_bytes(stream: dict[str, Any], found: Evaluated, items: float, buffer_bytes: float) -> float:
    """What is touched reaches DRAM once, in whole sectors, and again in each pass if no cache can hold it."""
    touched, first, last, passes = 0.0, math.inf, -math.inf, 1.0
    for access in stream["accesses"]:
        weight, address = found.values[access["weight"]], found.values[access["address"]]
        runs = found.mean(access["weight"]) * items
        if not runs > 0:
            continue
        low = high = address
        if not isinstance(address, float):
            address = address if isinstance(weight, float) else address[weight > 0]
            low, high = np.minimum.reduce(address), np.maximum.reduce(address)
        low, high = low + access["offsets"][0], high + access["offsets"][1]
        if not math.isfinite(high - low):
            low, high = 0.0, math.inf
        first, last = min(first, low), max(last, high)
        unbounded = access["gather"] and buffer_bytes == math.inf
        again = found.mean(access["passes"])
        touched += min(runs / again * access["bytes" if unbounded else "sector_bytes"], high - low)
        passes = max(passes, again)
    footprint = float(max(0.0, min(touched * stream["scale"], last - first, buffer_bytes)))
    return footprint * passes if footprint * min(1.0, RESIDENT_ITEMS / items) > CACHE_BYTES else footprint


def _summary(each: Mapping[str, float], items: float, dram_bytes: float, parallel_items: float) -> Description:
    """From the operations of the mean work-item."""
    counts = {name: max(0.0, each.get(name, 0.0)) for name in (*FEATURES, FP64, FUSED, WAITS, *MORE)}
    floating = sum(counts[name] for name in sorted(FLOATING))
    work = {
        "fp32_ops": max(0.0, floating - counts[FP64]) + counts[MORE_FP32],
        "fp64_ops": counts[FP64] + counts[MORE_FP64],
        "int_ops": sum(counts[name] for name in FEATURES if name.startswith("int_")) + counts[MORE_INT],
        "sf_ops": counts["sf"] + counts[MORE_SF],
        "local_ops": counts["loc_access"],
        "global_ops": counts["gl_access"],
    }
    work |= {"fp32_instructions": max(0.0, work["fp32_ops"] - counts[FUSED]), "load_waits": counts[WAITS]}
    work = {name: count * items for name, count in work.items()}
    work |= {"dram_bytes": dram_bytes, "items": items, "parallel_items": parallel_items}
    return Description(shares(counts), min(1.0, counts[FP64] / (floating or 1)), work)


def _parallel_share(plan: Plan, found: Evaluated) -> float:
    """The mean work-item's operations over the busiest one's."""
    operations = sum((found.values[step] * sum(counts.values()) for step, counts in plan["counts"]), 0.0)
    most = operations if isinstance(operations, float) else operations.max()
    return min(1.0, found.sample.mean(operations) / float(most)) if most > 0 else 1.0


def _describe(kernel: Kernel, launch: _Launch) -> Description:
    items = float(math.prod(launch.global_size))
    if plan := kernel.plan:
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError):
            found = _evaluate(plan, launch)
            each: dict[str, float] = defaultdict(float)
            for step, counts in plan["counts"]:
                runs = found.mean(step)
                for name, count in counts.items():
                    each[name] += runs * count
            dram_bytes = sum(
                _dram_bytes(stream, found, items, launch.buffer_bytes.get(stream["buffer"]) or math.inf)
                for stream in plan["streams"]
            )
            if math.isfinite(sum(each.values()) * items + dram_bytes):
                return _summary(each, items, float(dram_bytes), max(1.0, items * _parallel_share(plan, found)))
    moved = min(4 * kernel.counts["gl_access"] * items, 2.0 * sum(launch.buffer_bytes.values()) or math.inf)
    return _summary({**kernel.counts, FP64: kernel.fp64}, items, moved, items)


def _guesses_for(loop: dict[str, Any], plan: Plan, launch: _Launch) -> dict[str, float]:
    guesses = {loop["uncounted"]: float(DEFAULT_TRIPS)} if loop["uncounted"] else {}
    for index, offset, code in loop["arguments"]:
        if launch.given(index, offset, code) is None:
            guesses[_scalar(plan, index, offset)["name"]] = _argument(plan, launch, index, offset, code)
    return guesses | {name: size for name, size in launch.guessed_sizes.items() if name in loop["sizes"]}


def _guesses(kernel: Kernel, launch: _Launch) -> dict[str, float]:
    """What stood in for each unknown on which the trip count of a loop that runs depends."""
    if not (plan := kernel.plan):
        return {}
    loops = [(loop, guesses) for loop in plan["loops"] if (guesses := _guesses_for(loop, plan, launch))]
    with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError):
        if loops:
            found = _evaluate(plan, launch)
            loops = [(loop, guesses) for loop, guesses in loops if found.mean(loop["entered"]) > 0]
    return {name: value for _, guesses in loops for name, value in guesses.items()}


def _sizes(
    kernel: Kernel, global_size: Sequence[int] | None, local_size: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, float]]:
    guessed: dict[str, float] = {}
    if not global_size:
        used = [step[1] for step in (kernel.plan or {}).get("steps", ()) if step[0] in IDS]
        global_size = DEFAULT_GLOBAL[max(used, default=0)]
        guessed[GLOBAL_SIZE] = float(math.prod(global_size))
    sizes = tuple(min(max(1, int(size)), 1 << 64) for size in global_size[:3])
    if not local_size or len(local_size) < len(sizes) or min(local_size) < 1:
        local_size = DEFAULT_LOCAL[len(sizes) - 1]
        guessed[LOCAL_SIZE] = float(math.prod(map(min, local_size, sizes)))
    return sizes, tuple(min(int(local), size) for local, size in zip(local_size, sizes, strict=False)), guessed


def scalars_of(kernel: Kernel) -> dict[str, tuple[int, int]]:
    """The numbers that a launch passes by value, by name: each one's argument, and its offset in that."""
    return {each["name"]: (each["index"], each["offset"]) for each in (kernel.plan or {}).get("scalars", ())}


def _by_place(kernel: Kernel, args: Mapping[str, float]) -> dict[tuple[int, int], float]:
    """Raises InputError for a name that is not one of the kernel's scalars."""
    places = scalars_of(kernel)
    for name, value in args.items():
        if name not in places:
            listed = ", ".join([*places][:NAMES_LISTED]) + " and more" * (len(places) > NAMES_LISTED)
            raise InputError(f"{kernel.name} has no scalar argument {name!r}; it has {listed or 'none'}")
        if not math.isfinite(value):
            raise InputError(f"the argument {name} is {value}, not a finite number")
    return {places[name]: value for name, value in args.items()}


def _named_launch(kernel: Kernel, global_size: Sequence[int] | None, args: Mapping[str, float]) -> _Launch:
    if global_size and (len(global_size) > 3 or min(global_size) < 1):
        raise InputError("a global size is one to three positive numbers")
    given = _by_place(kernel, args) if kernel.plan else {}
    return _Launch(*_sizes(kernel, global_size, None), lambda index, offset, _: given.get((index, offset)), {})


def _live_launch(
    kernel: Kernel,
    global_size: Sequence[int] | None,
    local_size: Sequence[int] | None,
    scalars: Mapping[int, bytes],
    buffer_bytes: Mapping[int, int],
) -> _Launch:
    def argument(index: int, offset: int, code: str) -> float | None:
        raw, size = scalars.get(index) or b"", struct.calcsize(f"={code}")
        whole = kernel.plan and kernel.plan["parameters"][index][2] == "scalar"
        fits = len(raw) == size if whole else 0 <= offset <= len(raw) - size
        return struct.unpack_from(f"={code}", raw, offset)[0] if fits else None

    buffers = {index: min(size, 1 << 64) for index, size in buffer_bytes.items() if size and size > 0}
    return _Launch(*_sizes(kernel, global_size, local_size), argument, buffers)


def describe(kernel: Kernel, global_size: Sequence[int] | None, args: Mapping[str, float]) -> Description:
    """For a launch that a user names. What is not given gets a default."""
    return _describe(kernel, _named_launch(kernel, global_size, args))


def guessed_bounds(kernel: Kernel, global_size: Sequence[int] | None, args: Mapping[str, float]) -> dict[str, float]:
    """The defaults that ``describe`` takes for loops' bounds, by the name of what is not known."""
    return _guesses(kernel, _named_launch(kernel, global_size, args))


def describe_live(
    kernel: Kernel,
    global_size: Sequence[int] | None,
    local_size: Sequence[int] | None,
    scalars: Mapping[int, bytes],
    buffer_bytes: Mapping[int, int],
) -> Description:
    """For a launch that a tap saw: the bytes given to clSetKernelArg and the buffers' sizes, by argument index."""
    return _describe(kernel, _live_launch(kernel, global_size, local_size, scalars, buffer_bytes))


def guessed_bounds_live(
    kernel: Kernel, global_size: Sequence[int] | None, local_size: Sequence[int] | None, scalars: Mapping[int, bytes]
) -> dict[str, float]:
    return _guesses(kernel, _live_launch(kernel, global_size, local_size, scalars, {}))


def reach(kernel: Kernel, global_size: Sequence[int], args: Mapping[str, float]) -> dict[int, float]:
    """About how many bytes into each buffer a launch goes, by argument index, leaving out indices read from data."""
    ends: dict[int, float] = defaultdict(float)
    if plan := kernel.plan:
        values = _evaluate(plan, _named_launch(kernel, global_size, args)).values
        for stream in plan["streams"]:
            for access in stream["accesses"]:
                if not access["gather"]:
                    end = np.max(np.where(values[access["weight"]] > 0, values[access["address"]], 0))
                    ends[stream["buffer"]] = max(ends[stream["buffer"]], float(end) + access["offsets"][1])
    return ends
