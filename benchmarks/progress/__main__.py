"""python benchmarks/progress [--seconds S] [--keep FOLDER] [SCENARIO…]

Run it with CLFREQ_MODE=observe: the program's own timing is the truth only while the clocks stay at stock.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent
sys.path[0] = str(FOLDER.parent)

from progress.analysis import Figure, Findings, analyse  # noqa: E402

SCENARIOS = ("one-queue", "two-queues", "side-by-side", "transfers", "tiny")
SHORTEST_S = 8  # the short kernel runs alone for four, and the meter gets time to settle
CLFREQ = [sys.executable, "-m", "clfreq"]


def _compile(folder: Path) -> Path:
    app = folder / "app"
    before, after = (shlex.split(os.environ.get(name, "")) for name in ("CFLAGS", "LDFLAGS"))
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
    subprocess.run(["cc", *before, *flags, "-o", app, FOLDER / "app.c", "-lOpenCL", *after], check=True)
    return app


def _row(name: str, figure: Figure, scale: float = 1, remark: str = "") -> None:
    measured = f"{scale * figure.measured:12,.3f}" if figure.measured else f"{'none':>12}"
    error = f"{figure.error:+8.2%}" if figure.error is not None else " " * 8
    print(f"  {name:26} {measured} {scale * figure.true:12,.3f} {error}  {remark}".rstrip())


def _show_findings(found: Findings) -> None:
    for number, half in enumerate(found.halves, 1):
        _row(f"launches/s, half {number}", half.launches_per_s, remark=f"known for {half.known:.0%} of the time")
    for number, half in enumerate(found.halves, 1):
        totals = [f"{name} {one.count:,.0f} × {1e6 * one.mean_s:,.1f}" for name, one in half.totals.items()]
        _row(f"duration in µs, half {number}", half.duration_s, 1e6, ", ".join(totals))
        _row("  against a deep run", Figure(half.duration_s.measured, half.in_run_s), 1e6)
    first, second = found.halves
    _row("second half over first", found.lengthening)
    _row("  against a deep run", Figure(found.lengthening.measured, second.in_run_s / first.in_run_s))


def _show_report(report: dict[str, Any], timing: dict[str, Any]) -> None:
    launches = [half["queues"][0]["launches"] for half in timing["halves"]]
    true_s = sum(count * each_s for count, each_s in zip(launches, timing["duration_s"], strict=True)) / sum(launches)
    times_ms = {kernel["name"]: (kernel["measured"] or {}).get("time_ms") for kernel in report["kernels"]}
    _row("report's time_ms, in µs", Figure(times_ms.get(timing["kernel"]), 1e3 * true_s), 1e3)
    print("  kernels:", ", ".join(f"{name} {time_ms or 0:.4f} ms" for name, time_ms in times_ms.items()))
    print("  phases:", ", ".join(f"[{phase['name']}] {phase['time_s']:.2f} s" for phase in report["phases"]) or "none")
    print("  on:", ", ".join(gpu["name"] for gpu in report["gpus"]), f"in {report['mode']} mode")


def _play(app: Path, scenario: str, seconds: float, kept: Path) -> bool:
    """Returns whether the trace gives the same decisions again."""
    trace_path, report_path = app.with_name(f"{scenario}.jsonl"), kept / f"{scenario}.report.json"
    cache = app.with_name(f"{scenario}.cache")  # no scenario starts from the profiles of another
    env = {**os.environ, "CLFREQ_TRACE": str(trace_path), "CLFREQ_CACHE_DIR": str(cache)}
    command = [*CLFREQ, "run", "--no-summary", "--report", report_path, "--"]
    command += [app, FOLDER / "kernels.cl", scenario, str(seconds)]
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    (kept / f"{scenario}.timing.json").write_bytes(printed)
    (kept / f"{scenario}.jsonl.gz").write_bytes(gzip.compress(trace_path.read_bytes()))
    timing = json.loads(printed)
    print(f"{scenario:28} {'clfreq':>12} {'the program':>12} {'error':>8}")
    _show_findings(analyse(trace_path, timing))
    _show_report(json.loads(report_path.read_text()), timing)
    check = subprocess.run([*CLFREQ, "explain", "--check", trace_path], env=env, stdout=subprocess.PIPE, text=True)
    print(f"  explain --check: exit {check.returncode}. {check.stdout.strip()}\n", flush=True)
    return check.returncode == 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/progress", description=__doc__.splitlines()[-1])
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=20.0, metavar="S", help="of each half (default: 20)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave progress.tar.gz")
    args = parser.parse_args()
    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]}: choose from {', '.join(SCENARIOS)}")
    if not SHORTEST_S <= args.seconds <= 3600:
        parser.error(f"--seconds must be from {SHORTEST_S} to 3600")
    return args


def main() -> int:
    args, has_failed = _arguments(), False
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        app, kept = _compile(Path(name)), Path(name, "progress")
        kept.mkdir()
        for scenario in args.scenarios or SCENARIOS:
            try:
                has_failed |= not _play(app, scenario, args.seconds, kept)
            except Exception:  # time on a GPU is dear, so the other scenarios still run, and all is kept
                traceback.print_exc()
                has_failed = True
        if args.keep:
            with tarfile.open(args.keep / "progress.tar.gz", "w:gz") as archive:
                archive.add(kept, kept.name)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
