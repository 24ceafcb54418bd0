"""Is a launch memory-bound or core-bound? Scores the prediction made before the launch against the GPU's counters.

    python benchmarks/boundness.py --out boundness.json    measures and scores; only reads the GPU, in under 5 minutes
    python benchmarks/boundness.py --score boundness.json  scores again, with today's analysis and model

By the counters, a launch is memory-bound if it uses at least half of the DRAM's peak bandwidth and none of the FP32,
FP64 and integer units is busier than the DRAM. Without GPM counters, NVML's memory utilisation stands for the first
and there is no second condition.
"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from clfreq.analysis.launch import describe_live
from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError, say
from clfreq.gpu import local_table
from clfreq.gpu.nvml import ARCHITECTURES
from clfreq.model.evidence import Work
from clfreq.model.roofline import memory_bound
from clfreq.system import terminal
from clfreq.system.files import MB, check_format, read_json, write_atomically
from clfreq.training.cases import MICRO_SIZES, Case, analysed, application_cases, micro_cases

FORMAT = 1
APPLICATIONS = Path(__file__).with_name("applications")
DRAM_SHARE = 0.5
GPM_METRICS = {"sm": 2, "occupancy": 3, "int": 4, "dram": 10, "fp64": 11, "fp32": 12}  # nvmlGpmMetricId_t
BUDGET_S, WINDOW_S = 290.0, 0.25  # GPM wants 0.1 s between two samples
WARM_UP_S = 0.25  # GPM's samples are over 0.1 s old, and the first must not show what ran before
UTILISATION_LAG_S = 0.2  # NVML's own utilisation looks back over about as long
SIZE_NAMES = ("small", "medium", "large")

Run = Callable[[float], None]  # keeps the kernel running for so many seconds
Record = dict[str, Any]


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        answer = query(*arguments)
    except pynvml.NVMLError:
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


class Counters:
    """Of one GPU, as fractions."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._samples = [_asked(pynvml.nvmlGpmSampleAlloc) for _ in range(2)]

    def facts(self) -> Record:
        names = ("Name", "Architecture", "NumGpuCores", "MemoryBusWidth", "EnforcedPowerLimit")
        facts = {name: _asked(getattr(pynvml, f"nvmlDeviceGet{name}"), self._handle) for name in names}
        facts["MaxClocks"] = self._clocks(pynvml.nvmlDeviceGetMaxClockInfo)
        return facts | {"Driver": _asked(pynvml.nvmlSystemGetDriverVersion)}

    def _clocks(self, query: Callable[..., Any]) -> list[int | None]:
        return [_asked(query, self._handle, kind) for kind in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)]

    def _sampled(self, which: int) -> bool:
        return all(self._samples) and _asked(pynvml.nvmlGpmSampleGet, self._handle, self._samples[which]) is not None

    def _metrics(self) -> Record:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(GPM_METRICS)
        request.sample1, request.sample2 = self._samples
        for index, number in enumerate(GPM_METRICS.values()):
            request.metrics[index].metricId = number
        if _asked(pynvml.nvmlGpmMetricsGet, request) is None:
            return {}
        metrics = zip(GPM_METRICS, request.metrics, strict=False)
        return {name: m.value / 100 for name, m in metrics if not m.nvmlReturn and 0 <= m.value < 200}

    def read(self, run: Run, seconds: float) -> Record:
        began = self._sampled(0)
        run(seconds)
        counters = self._metrics() if began and self._sampled(1) else {}
        if "dram" not in counters:
            run(UTILISATION_LAG_S)
        if rates := _asked(pynvml.nvmlDeviceGetUtilizationRates, self._handle):
            counters |= {"nvml_memory": rates.memory / 100, "nvml_gpu": rates.gpu / 100}
        return counters | {"clocks_mhz": self._clocks(pynvml.nvmlDeviceGetClockInfo)}


def bound_by_counters(counters: Mapping[str, float]) -> bool | None:
    if "dram" in counters:
        return counters["dram"] >= max(DRAM_SHARE, *(counters.get(unit, 0) for unit in ("fp32", "fp64", "int")))
    return counters["nvml_memory"] >= DRAM_SHARE if "nvml_memory" in counters else None


def bound_by_shares(shares: Mapping[str, float], table: ClockTable) -> bool:
    """The same roofline, knowing only the static shares: each global access is taken to move four bytes."""
    work = Work(
        dram_bytes=4 * shares["gl_access"],
        fp32_ops=shares["float_add"] + shares["float_mul"] + shares["float_div"],
        int_ops=sum(share for name, share in shares.items() if name.startswith("int_")),
        sf_ops=shares["sf"],
        local_ops=shares["loc_access"],
        global_ops=shares["gl_access"],
    )
    return memory_bound(work, table)


def predict(launch: Record, sources: Sequence[str], table: ClockTable) -> Record:
    """From what a tap sees before the launch."""
    kernel = analysed(sources[launch["source"]])[launch["kernel"]]
    scalars = {int(index): bytes.fromhex(raw) for index, raw in launch["scalars"].items()}
    buffers = {int(index): size for index, size in launch["buffer_bytes"].items()}
    shares, _, work = describe_live(kernel, launch["global_size"], launch["local_size"], scalars, buffers)
    return {
        "static_shares": kernel.shares,
        "shares": shares,
        "work": work,
        "by_launch": memory_bound(Work(**work), table),
        "by_shares": bound_by_shares(kernel.shares, table),
    }


def all_cases() -> Iterator[tuple[str, Case]]:
    """One size after another, so that a run cut short still has every kernel."""
    applications = application_cases(APPLICATIONS)
    for index, size in enumerate(MICRO_SIZES):
        for case in applications[index :: len(MICRO_SIZES)] + micro_cases(size):
            yield SIZE_NAMES[index], case


def measure(
    device: Any, counters: Counters, table: ClockTable, cases: Sequence[tuple[str, Case]], out: Path, budget_s: float
) -> Record:
    from clfreq.training.calibration_bench import Bench

    deadline, bench, sources = time.monotonic() + budget_s, Bench(device), list[str]()
    stored = {name: getattr(table, name) for name in ClockTable.__dataclass_fields__}
    results: Record = {"format": FORMAT, "device": device.name, "gpu": counters.facts(), "table": stored}
    results |= {"sources": sources, "launches": [], "failed": [], "planned": len(cases)}
    for done, (size, case) in enumerate(cases):
        if (left_s := deadline - time.monotonic()) <= 0:
            say(f"out of time after {done} of {len(cases)} launches")
            break
        record: Record = {"name": case.name, "role": case.role, "size": size, "kernel": case.kernel}
        try:
            launch = case.prepare()
            sources += [case.source] * (case.source not in sources)
            record |= {
                "source": sources.index(case.source),
                "global_size": launch.global_size,
                "local_size": launch.local_size,
                "scalars": {index: raw.hex() for index, raw in launch.scalars.items()},
                "buffer_bytes": launch.buffer_bytes,
            }
            try:
                record["predicted"] = predict(record, sources, table)
            except Exception as error:  # scoring can make up for this later, but not for a launch left out
                say(f"{case.name}: {error}")
            with bench.repeating(case, launch) as repeater:
                repeater.run(WARM_UP_S)
                repeater.lap_ms()
                window_s = max(WINDOW_S / 2, min(WINDOW_S, left_s / (len(cases) - done) / 2))
                record["counters"] = counters.read(repeater.run, window_s)
                record["time_ms"] = repeater.lap_ms()
            results["launches"].append(record)
        except Exception as error:  # one case must not cost the rest
            say(f"{case.name} ({size}) failed: {error!r}")
            results["failed"].append(record | {"error": repr(error)})
        write_atomically(out, json.dumps(results).encode())
    return results


def score(results: Record) -> str:
    stored = results["table"]
    pairs, stock = tuple(Clocks(*pair) for pair in stored["pairs"]), Clocks(*stored["stock"])
    table = ClockTable(**stored | {"pairs": pairs, "stock": stock})
    judged = [
        launch | predict(launch, results["sources"], table) | {"truth": truth}
        for launch in results["launches"]
        if (truth := bound_by_counters(launch["counters"])) is not None
    ]
    if not judged:
        raise InputError("no launch has a reading of the memory's utilisation")
    groups = {"all": judged}
    groups |= {name: [j for j in judged if name in (j["role"], j["size"])] for name in ("app", "micro", *SIZE_NAMES)}
    rates = [
        [name, len(group), f"{sum(j['truth'] for j in group) / len(group):.1%}"]
        + [f"{sum(j[by] == j['truth'] for j in group) / len(group):.1%}" for by in ("by_launch", "by_shares")]
        for name, group in groups.items()
        if group
    ]
    units = ("dram", "fp32", "int", "nvml_memory")
    misses = [
        [j["name"], j["size"], "memory" if j["by_launch"] else "core", f"{j['time_ms'] or 0:.3f}"]
        + [f"{j['counters'][unit]:.0%}" if unit in j["counters"] else "" for unit in units]
        for j in judged
        if j["by_launch"] != j["truth"]
    ]
    by_gpm = sum("dram" in j["counters"] for j in judged)
    return "\n\n".join(
        [
            terminal.table(["missed", "size", "predicted", ">ms", *(f">{unit}" for unit in units)], misses),
            f"Measured on {results['device']}: {len(judged)} of {results['planned']} launches, {by_gpm} by GPM",
            terminal.table(["launches", ">count", ">memory-bound", ">agrees: launch", ">agrees: ten shares"], rates),
        ]
    )


def _find_gpu() -> tuple[Any, Any]:
    """The first OpenCL device that NVML knows, and NVML's handle for it."""
    from clfreq.training.calibration_bench import devices

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise InputError(f"NVML does not start: {error}") from None
    for device in devices():
        for handle in handles if "nvidia" in device.vendor.lower() else ():
            with contextlib.suppress(pynvml.NVMLError):
                if len(handles) == 1 or pynvml.nvmlDeviceGetPciInfo(handle).bus == device.pci_bus_id_nv:
                    return device, handle
    raise InputError("no OpenCL device is an NVIDIA GPU that NVML lists")


def _top_clocks(facts: Record) -> ClockTable:
    """The roofline needs only the top clocks, so a GPU that lists no others will do."""
    (core_mhz, mem_mhz), architecture = facts["MaxClocks"], ARCHITECTURES.get(facts["Architecture"], "")
    table = ClockTable.of(facts["Name"], architecture, {mem_mhz: [core_mhz]})
    return replace(table, fp32_lanes=facts["NumGpuCores"], bus_bits=facts["MemoryBusWidth"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--out", type=Path, help="measure, and write everything to this JSON file as it goes")
    what.add_argument("--score", type=Path, help="score such a file again")
    args = parser.parse_args(argv)
    try:
        if args.out:
            table = None
            with contextlib.suppress(InputError):
                table = local_table()  # first, as it loads NVML anew
            device, handle = _find_gpu()
            counters = Counters(handle)
            table = table or _top_clocks(counters.facts())
            results = measure(device, counters, table, list(all_cases()), args.out, BUDGET_S)
        else:
            results = read_json(args.score, 64 * MB)
            check_format(results.get("format"), FORMAT, args.score)
        print(score(results))
    except (InputError, OSError) as error:
        say(error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
