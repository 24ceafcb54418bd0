"""Time, memory and size of merging reports and of writing the page, each beside a baseline from the same run.

python benchmarks/reports.py [RANKS]
python benchmarks/reports.py --jobs 100000 [--gpus 512]

The reports are made up from the sample. A rank's is at full size: 2,000 timeline samples and 100 kernels with curves,
two ranks to a GPU. Each is of a million launches. A job's is small, has kernels that no other job has, and overlaps
the next job on its GPU. Every other one is observed, and has a forecast.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from clfreq.core.policy import POLICIES
from clfreq.governor.recorder import MAX_POINTS
from clfreq.governor.summary import KERNELS_WITH_CURVES
from clfreq.system import terminal

SAMPLE = Path(__file__).parent.parent / "tests/samples/report-1.json"
PARSE = "import json, sys\nfor name in sys.argv[1:]: json.load(open(name))"
PARSE_FOLDER = "import json, os, sys\nfor entry in os.scandir(sys.argv[1]): json.load(open(entry))"
# A child's peak memory starts from its parent's, so the parent must be small.
WEIGH = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"""
# What a governor has loaded when it writes the report.
SAVE = """import json, sys
from clfreq.governor.server import Report
Report(json.load(open(sys.argv[1]))).save(sys.argv[2])"""


def full_size() -> dict[str, Any]:
    report: dict[str, Any] = json.loads(SAMPLE.read_text())
    rows, kernels = report["gpus"][0]["timeline"], report["kernels"]
    report["gpus"][0]["timeline"] = [[round(n * 0.437, 3), *rows[n % len(rows)][1:]] for n in range(MAX_POINTS)]
    report["kernels"] = [
        kernels[n % len(kernels)] | {"name": f"kernel_{n}", "launches": 10**6 // KERNELS_WITH_CURVES}
        for n in range(KERNELS_WITH_CURVES)
    ]
    return report


def write_ranks(folder: Path, count: int) -> list[Path]:
    report = full_size()
    text, uuid = json.dumps(report, separators=(",", ":")), report["gpus"][0]["uuid"]
    paths = [folder / f"rank-{rank}.json" for rank in range(count)]
    for rank, path in enumerate(paths):
        path.write_text(text.replace(uuid, f"GPU-{rank // 2:036}").replace('"rank":0', f'"rank":{rank}'))
    return paths


def write_jobs(folder: Path, count: int, gpus: int) -> None:
    report = json.loads(SAMPLE.read_text())
    (gpu,), forecast = report["gpus"], {"saving": 0.08, "interval": [0.03, 0.13], "slowdown": 0.04}
    gpu["timeline"] = gpu["timeline"][:10]
    folder.mkdir()
    for job in range(count):
        uuid, began_s = f"GPU-{job % gpus:036}", 500 * (job // gpus)
        window = {"began_unix_s": 1.8e9 + began_s, "time_s": 600, "counter_j": [300 * began_s, 300 * (began_s + 600)]}
        observed = {"forecast": dict.fromkeys(POLICIES, forecast)} if job % 2 else {}
        own = {
            "command": ["python", "train.py", "--seed", str(job)],
            "user": f"user{job % 300}",
            "ranks": [{"rank": 0, "host": f"node{job % gpus // 4}", "pid": 1000 + job, "job": str(1 + job)}],
            "gpus": [gpu | window | observed | {"uuid": uuid, "energy_j": 300 * 600}],
            "kernels": [kernel | {"gpu": uuid, "program": f"{job:012x}"} for kernel in report["kernels"]],
            "notes": [f"process {job}, which clfreq does not govern, is computing"],
        }
        (folder / f"{job}.json").write_text(json.dumps(report | own, separators=(",", ":")))


def measure(*arguments: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    began_s = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-S", "-c", WEIGH, sys.executable, *map(str, arguments)])
    cpu_s, peak_mb = map(float, printed.split())
    return time.monotonic() - began_s, cpu_s, peak_mb


Group = list[tuple[str, list[Any], list[Path]]]  # a label, Python's arguments and the files to weigh; a baseline first


def of_ranks(folder: Path, count: int) -> list[Group]:
    paths = write_ranks(folder, count)
    merge = ["-m", "clfreq", "report", *paths, "--output"]
    return [
        [
            (f"json.load of {len(paths):,} ranks (baseline)", ["-c", PARSE, *paths], paths),
            ("merged as JSON", [*merge, folder / "all.json"], [folder / "all.json"]),
            ("merged as a page", [*merge, folder / "all.html"], [folder / "all.html"]),
        ],
        [
            ("one rank as JSON (baseline)", ["-c", SAVE, paths[0], folder / "one.json"], [folder / "one.json"]),
            ("one rank as a page", ["-c", SAVE, paths[0], folder / "one.html"], [folder / "one.html"]),
        ],
    ]


def of_jobs(folder: Path, count: int, gpus: int) -> list[Group]:
    write_jobs(jobs := folder / "jobs", count, gpus)
    report = ["-m", "clfreq", "report", jobs]
    return [
        [
            (f"json.load of {count:,} jobs (baseline)", ["-c", PARSE_FOLDER, jobs], [jobs]),
            ("as CSV", [*report, "--output", folder / "jobs.csv"], [folder / "jobs.csv"]),
            ("merged as a table", report, []),
            ("merged as a page", [*report, "--output", folder / "all.html"], [folder / "all.html"]),
        ]
    ]


def size(path: Path) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(path)) if path.is_dir() else path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ranks", nargs="?", type=int, default=1000)
    parser.add_argument("--jobs", type=int, help="measure a folder of this many jobs' reports, in place of the ranks")
    parser.add_argument("--gpus", type=int, default=512, help="that those jobs ran on")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        for group in of_jobs(Path(name), args.jobs, args.gpus) if args.jobs else of_ranks(Path(name), args.ranks):
            results = [measure(*arguments) for _, arguments, _ in group]
            for (label, _, files), (wall_s, cpu_s, peak_mb) in zip(group, results, strict=True):
                figures = wall_s, cpu_s, cpu_s / results[0][1], peak_mb, sum(map(size, files)) / 1e6
                rows.append([label, *(f"{figure:.2f}" for figure in figures)])
    print(terminal.table(["Measured", ">Wall s", ">CPU s", ">x baseline", ">Peak MB", ">File MB"], rows))


if __name__ == "__main__":
    main()
