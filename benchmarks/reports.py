"""Time, memory and size of merging reports and of writing the page, each beside a baseline from the same run.

python benchmarks/reports.py [RANKS]

The reports are made up from the sample, at full size: 2,000 timeline samples and 100 kernels with curves for each rank,
two ranks to a GPU. Each is of a million launches.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from clfreq.governor.recorder import MAX_POINTS
from clfreq.governor.summary import KERNELS_WITH_CURVES
from clfreq.system import terminal

SAMPLE = Path(__file__).parent.parent / "tests/samples/report-1.json"
PARSE = "import json, sys\nfor name in sys.argv[1:]: json.load(open(name))"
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


def measure(*arguments: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    began_s = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit("a measured command failed")
    return time.monotonic() - began_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = write_ranks(folder, int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
        merge = ["-m", "clfreq", "report", *paths, "--output"]
        groups: list[list[tuple[str, list[Any], list[Path]]]] = [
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
        rows = []
        for group in groups:
            results = [measure(*arguments) for _, arguments, _ in group]
            for (label, _, files), (wall_s, cpu_s, peak_mb) in zip(group, results, strict=True):
                figures = wall_s, cpu_s, cpu_s / results[0][1], peak_mb, sum(f.stat().st_size for f in files) / 1e6
                rows.append([label, *(f"{figure:.2f}" for figure in figures)])
    print(terminal.table(["Measured", ">Wall s", ">CPU s", ">x baseline", ">Peak MB", ">File MB"], rows))


if __name__ == "__main__":
    main()
