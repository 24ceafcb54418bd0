"""The work of one launch: a kernel's plan, evaluated for a fixed sample of work-items and iterations."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clfreq.analysis.formulas import DATA, IDS
from clfreq.analysis.operations import FLOATING, FP64, MORE, MORE_FP32, MORE_FP64, MORE_INT, MORE_SF
from clfreq.analysis.types import DEFAULT_TRIPS, PITCH, Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES, shares
from clfreq.system.files import MB

SAMPLES = 256
DEFAULT_GLOBAL = ((1 << 20,), (1024, 1024), (128, 128, 64))  # by the dimensions that the kernel uses
DEFAULT_LOCAL = ((256,), (16, 16), (8, 8, 4))
MAX_TRIPS = 2.0**40
# More than any GPU's cache holds, and about as many work-items as a large one runs at a time.
CACHE_BYTES, RESIDENT_ITEMS = 64 * MB, 1 << 18

# Each row takes each of SAMPLES evenly spaced fractions once, and any two rows fill the square evenly.
_STRIDES = (1, 99, 67, 115, 41, 27, 75, 23, 105, 59, 47)
_FRACTIONS = [
    ((np.arange(SAMPLES) * stride + 37 * row) % SAMPLES + 0.5) / SAMPLES for row, stride in enumerate(_STRIDES)
]
_GROUP, _LOCAL, _PROGRESS, _DATA = _FRACTIONS[0:6:2], _FRACTIONS[1:6:2], _FRACTIONS[6:10], _FRACTIONS[10]
_MEAN = np.full(SAMPLES, 1 / SAMPLES)

Sampled = Any  # a number, or an array with one for each sample


class Description(NamedTuple):
    shares: dict[str, float]  # the ten, weighted by trip counts
    fp64_share: float  # of the floating-point operations among those
    work: dict[str, float]  # the launch's totals


def _trips(steps: Sampled) -> Sampled:
    if isinstance(steps, float):
        return max(steps, 0.0) + 1 if steps < MAX_TRIPS else float(DEFAULT_TRIPS)
    return np.where(steps < MAX_TRIPS, np.maximum(steps, 0.0) + 1, DEFAULT_TRIPS)


def _bitwise(op: Callable[[Any, Any], Any]) -> Callable[[Sampled, Sampled], Sampled]:
    return lambda a, b: op(np.asarray(a).astype(np.int64), np.asarray(b).astype(np.int64)) * 1.0


def _comparison(op: Callable[[Any, Any], Any]) -> Callable[[Sampled, Sampled], Sampled]:
    return lambda a, b: op(a, b) * 1.0


_OPERATIONS: dict[str, Callable[..., Sampled]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": np.divide,
    "quotient": lambda a, b: np.trunc(np.divide(a, b)),
    "rem": lambda a, b: a - np.floor(np.divide(a, b)) * b,
    "min": np.minimum,
    "max": np.maximum,
    "trips_to": lambda distance, step: _trips(np.ceil(np.divide(distance, step))),
    "trips_past": lambda distance, step: _trips(np.floor(np.divide(distance, step)) + 1),
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "exp2", "log2")},
    **{name: _bitwise(getattr(np, f"bitwise_{name}")) for name in ("and", "or", "xor")},
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}


@dataclass(frozen=True)
class _Launch:
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    argument: Callable[[int, int, str], float | None]  # by index, offset and struct format
    buffer_bytes: Mapping[int, int]


@functools.lru_cache(maxsize=64)
def _grid(size: int, local: int, dimension: int) -> dict[str, Sampled]:
    groups = float(-(-size // local))
    group, within = np.floor(_GROUP[dimension] * groups), np.floor(_LOCAL[dimension] * local)
    ids = (np.minimum(group * local + within, size - 1.0), within, group)
    sizes = {"global_size": float(size), "local_size": float(local), "num_groups": groups}
    return sizes | dict(zip(IDS, ids, strict=True))


def _argument(plan: dict[str, Any], launch: _Launch, index: int, offset: int, code: str) -> float:
    value = launch.argument(index, offset, code)
    if value is not None and math.isfinite(value):
        return float(value)
    extent = plan["parameters"][index][3]
    if code in "efd":
        return 1.0
    if extent == PITCH:
        extent = 0 if len(launch.global_size) > 1 else None
    return float(DEFAULT_TRIPS if extent is None else (*launch.global_size, 1, 1)[extent])


def _run(plan: dict[str, Any], launch: _Launch) -> list[Sampled]:
    """The value of each step."""
    values: list[Sampled] = []
    sizes, local = (*launch.global_size, 1, 1), (*launch.local_size, 1, 1)
    for step in plan["steps"]:
        op = step[0]
        if function := _OPERATIONS.get(op):
            value = function(values[step[1]], values[step[2]]) if len(step) == 3 else function(values[step[1]])
        elif op == "number":
            value = float(step[1])
        elif op == "argument":
            value = _argument(plan, launch, *step[1:])
        elif op == "progress":
            value = _PROGRESS[(step[1] - 1) % len(_PROGRESS)]
        elif op in (DATA, "buffer", "bytes"):
            value = _DATA if op == DATA else 0.0
        else:
            value = _grid(sizes[step[1]], local[step[1]], step[1])[op]
        values.append(value)
    return values


def _mean(value: Sampled) -> float:
    return float(value if isinstance(value, float) else value.dot(_MEAN))


def _dram_bytes(stream: dict[str, Any], values: list[Sampled], items: float, buffer_bytes: float) -> float:
    """What is touched reaches DRAM once, in whole sectors, and again in each pass if no cache can hold it."""
    touched, first, last, passes = 0.0, math.inf, -math.inf, 1.0
    for access in stream["accesses"]:
        weight, address = values[access["weight"]], values[access["address"]]
        runs = _mean(weight) * items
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
        again = _mean(values[access["passes"]])
        touched += min(runs / again * access["bytes" if unbounded else "sector_bytes"], high - low)
        passes = max(passes, again)
    footprint = float(max(0.0, min(touched * stream["scale"], last - first, buffer_bytes)))
    return footprint * passes if footprint * min(1.0, RESIDENT_ITEMS / items) > CACHE_BYTES else footprint


def _summary(each: Mapping[str, float], items: float, dram_bytes: float) -> Description:
    """From the operations of the mean work-item."""
    counts = {name: max(0.0, each.get(name, 0.0)) for name in (*FEATURES, FP64, *MORE)}
    floating = sum(counts[name] for name in sorted(FLOATING))
    work = {
        "fp32_ops": max(0.0, floating - counts[FP64]) + counts[MORE_FP32],
        "fp64_ops": counts[FP64] + counts[MORE_FP64],
        "int_ops": sum(counts[name] for name in FEATURES if name.startswith("int_")) + counts[MORE_INT],
        "sf_ops": counts["sf"] + counts[MORE_SF],
        "local_ops": counts["loc_access"],
        "global_ops": counts["gl_access"],
    }
    work = {"dram_bytes": dram_bytes, **{name: count * items for name, count in work.items()}, "items": items}
    return Description(shares(counts), min(1.0, counts[FP64] / (floating or 1)), work)


def _describe(kernel: Kernel, launch: _Launch) -> Description:
    items = float(math.prod(launch.global_size))
    if plan := kernel.plan:
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError):
            values = _run(plan, launch)
            each: dict[str, float] = defaultdict(float)
            for step, counts in plan["counts"]:
                runs = _mean(values[step])
                for name, count in counts.items():
                    each[name] += runs * count
            dram_bytes = sum(
                _dram_bytes(stream, values, items, launch.buffer_bytes.get(stream["buffer"]) or math.inf)
                for stream in plan["streams"]
            )
            if math.isfinite(sum(each.values()) * items + dram_bytes):
                return _summary(each, items, float(dram_bytes))
    moved = min(4 * kernel.counts["gl_access"] * items, 2.0 * sum(launch.buffer_bytes.values()) or math.inf)
    return _summary({**kernel.counts, FP64: kernel.fp64}, items, moved)


def _sizes(
    kernel: Kernel, global_size: Sequence[int] | None, local_size: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not global_size:
        used = [step[1] for step in (kernel.plan or {}).get("steps", ()) if step[0] in IDS]
        global_size = DEFAULT_GLOBAL[max(used, default=0)]
    sizes = tuple(min(max(1, int(size)), 1 << 64) for size in global_size[:3])
    if not local_size or len(local_size) < len(sizes) or min(local_size) < 1:
        local_size = DEFAULT_LOCAL[len(sizes) - 1]
    return sizes, tuple(min(int(local), size) for local, size in zip(local_size, sizes, strict=False))


def _by_index(kernel: Kernel, args: Mapping[str, float]) -> dict[int, float]:
    """Arguments by index. Raises InputError for a name that is not one of the kernel's scalars."""
    parameters = enumerate(kernel.plan["parameters"] if kernel.plan else ())
    indices = {name: index for index, (name, _, kind, _) in parameters if kind == "scalar"}
    for name, value in args.items():
        if name not in indices:
            raise InputError(f"{kernel.name} has no scalar argument {name!r}; it has {', '.join(indices) or 'none'}")
        if not math.isfinite(value):
            raise InputError(f"the argument {name} is {value}, not a finite number")
    return {indices[name]: value for name, value in args.items()}


def _named_launch(kernel: Kernel, global_size: Sequence[int] | None, args: Mapping[str, float]) -> _Launch:
    if global_size and (len(global_size) > 3 or min(global_size) < 1):
        raise InputError("a global size is one to three positive numbers")
    given = _by_index(kernel, args) if kernel.plan else {}
    return _Launch(*_sizes(kernel, global_size, None), lambda index, *_: given.get(index), {})


def describe(kernel: Kernel, global_size: Sequence[int] | None, args: Mapping[str, float]) -> Description:
    """For a launch that a user names. What is not given gets a default."""
    return _describe(kernel, _named_launch(kernel, global_size, args))


def reach(kernel: Kernel, global_size: Sequence[int], args: Mapping[str, float]) -> dict[int, float]:
    """About how many bytes into each buffer a launch goes, by argument index, leaving out indices read from data."""
    ends: dict[int, float] = defaultdict(float)
    with np.errstate(all="ignore"):
        values = _run(kernel.plan, _named_launch(kernel, global_size, args)) if kernel.plan else []
        for stream in kernel.plan["streams"] if kernel.plan else ():
            for access in stream["accesses"]:
                if not access["gather"]:
                    end = np.max(np.where(values[access["weight"]] > 0, values[access["address"]], 0))
                    ends[stream["buffer"]] = max(ends[stream["buffer"]], float(end) + access["offsets"][1])
    return ends


def describe_live(
    kernel: Kernel,
    global_size: Sequence[int] | None,
    local_size: Sequence[int] | None,
    scalars: Mapping[int, bytes],
    buffer_bytes: Mapping[int, int],
) -> Description:
    """For a launch that a tap saw: the bytes given to clSetKernelArg and the buffers' sizes, by argument index."""

    def argument(index: int, offset: int, code: str) -> float | None:
        raw, size = scalars.get(index) or b"", struct.calcsize(f"={code}")
        whole = kernel.plan and kernel.plan["parameters"][index][2] == "scalar"
        fits = len(raw) == size if whole else 0 <= offset <= len(raw) - size
        return struct.unpack_from(f"={code}", raw, offset)[0] if fits else None

    buffers = {index: min(size, 1 << 64) for index, size in buffer_bytes.items() if size and size > 0}
    return _describe(kernel, _Launch(*_sizes(kernel, global_size, local_size), argument, buffers))
