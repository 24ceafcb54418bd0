"""Scores and speed of the activity predictor.

python benchmarks/activity.py scores FOLDER   MCC on each trace in the folder; further options go to evaluate
python benchmarks/activity.py speed TRACE     CPU time and memory, each beside a baseline from the same run
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from clfreq.activity import CountDCRBM
from clfreq.activity.task import WINDOW, make_tasks, read_counts, read_events
from clfreq.activity.trace import read_trace
from clfreq.system import terminal
from clfreq.system.extras import need

ROWS = 40_000
IN_MEAN = ("backprop", "bfs", "hotspot", "srad")


def evaluate(trace: Path, *options: str) -> tuple[list[dict[str, Any]], float, float]:
    """The results, CPU seconds and peak megabytes of the command."""
    command = [sys.executable, "-m", "clfreq", "activity", "evaluate", str(trace), "--json", *options]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdout=output)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"evaluate failed on {trace}")
        output.seek(0)
        return json.load(output)["results"], usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def scores(folder: Path, options: list[str]) -> None:
    results = []
    for trace in sorted(folder.glob("*.csv*")):
        name = trace.name.partition(".")[0]
        rows = evaluate(trace, "--split", "kernel" if name == "backprop" else "time", "--history", "10", *options)[0]
        results += [{**row, "trace": name} for row in rows if not row["not_scorable"]]
    for past, heading in ((False, "From the counts alone"), (True, "With the target's past")):
        table: dict[tuple[str, str], dict[str, float]] = {}
        for row in results:
            if row["past_misses"] == past:
                table.setdefault((row["trace"], row["target"]), {})[row["objective"] or row["model"]] = row["mcc"]
        models = list(dict.fromkeys(itertools.chain(*table.values())))
        if data := [row for (name, target), row in table.items() if name in IN_MEAN and target.startswith("miss_dc")]:
            table[f"mean of {len(data)}", "miss_dc_*"] = {key: fmean(row[key] for row in data) for key in models}
        cells = ([*key, *(f"{row.get(model, np.nan):.2f}" for model in models)] for key, row in table.items())
        print(heading, terminal.table(("trace", "target", *(f">{model}" for model in models)), cells), sep="\n")


def microseconds(work: Callable[[], object], repeats: int) -> float:
    work()
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats * 1e6


def speed(path: Path) -> None:
    trace = read_trace(path)
    task = make_tasks(trace, ["miss_dc_read"], [], WINDOW, None)[0]
    X, y = read_counts(trace, task.columns, "count"), task.labels(read_events(trace, task))
    model, online = CountDCRBM(epochs=1).fit(X, y), CountDCRBM(objective="cd")
    windows, recent = model.machine_.windows(X), X[1000:1011]
    linear = need("sklearn.linear_model").SGDClassifier(loss="log_loss").partial_fit(windows[:999], y[:999], [0, 1])
    linear_update = microseconds(lambda: linear.partial_fit(windows[1010:1011], [1]), 500)
    rows = [
        (
            "one prediction in a batch, µs; logistic regression",
            microseconds(lambda: model.predict_proba(X), 10) / len(X),
            microseconds(lambda: linear.predict_proba(np.array(windows)), 10) / len(X),
        ),
        (
            "one prediction alone, µs; the same",
            microseconds(lambda: model.predict_proba(recent, [-1]), 2000),
            microseconds(lambda: linear.predict_proba(windows[1010:1011]), 500),
        ),
        ("one update, µs; the same", microseconds(lambda: model.partial_fit(recent, [1], [-1]), 2000), linear_update),
        ("one by cd, µs; the same", microseconds(lambda: online.partial_fit(recent, [1], [-1]), 2000), linear_update),
    ]
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for length in (ROWS, 10 * ROWS):
            repeated, rest = Path(folder, "trace.csv"), (row.partition(trace.separator)[2] for row in trace.rows)
            lines = [trace.separator.join(trace.columns[1:]), *itertools.islice(itertools.cycle(rest), length)]
            repeated.write_text("\n".join(lines))  # without the first column, whose cycles would start again
            costs.append(evaluate(repeated)[1:])
    for what, short, long in zip(("CPU s", "peak MB"), *costs, strict=True):
        rows.append((f"evaluate on {10 * ROWS:,} cycles, {what}; on {ROWS:,}", long, short))
    cells = ([what, f"{own:.4g}", f"{baseline:.4g}", f"{own / baseline:.2f}"] for what, own, baseline in rows)
    print(terminal.table(("what; its baseline", ">measured", ">baseline", ">ratio"), cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("scores", "speed"))
    parser.add_argument("path", type=Path)
    args, further = parser.parse_known_args()
    if args.what == "scores":
        scores(args.path, further)
    else:
        speed(args.path)
