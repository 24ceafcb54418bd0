"""The paper's figures: learning curves, and the prediction against the truth."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.activity.evaluation import Run
from clfreq.core.errors import printable
from clfreq.reports.plots import write_figure
from clfreq.system.extras import need

MAX_POINTS = 2000
CURVES = (
    ("validation scores", {"mcc": "MCC", "f1": "F1", "accuracy": "accuracy"}),
    ("reconstruction error", {"reconstruction": "mean square"}),
    ("classification error", {"cross_entropy": "cross-entropy"}),
)


def _curves(panels: Sequence[Any], run: Run) -> None:
    for axes, (title, keys) in zip(panels, CURVES, strict=True):
        axes.set_title(title, fontsize=9)
        if not run.curve:
            axes.text(0.5, 0.5, "no validation:\na single class", ha="center", va="center")
            axes.set(xticks=[], yticks=[])
            continue
        for key, label in keys.items():
            axes.plot(range(1, len(run.curve) + 1), [point[key] for point in run.curve], label=label)
        axes.axvline(run.predictor.model.epochs, color="0.5", linestyle=":", label="chosen")
        axes.set_xlabel("epoch")
        axes.legend(fontsize=7)


def _prediction(axes: Any, run: Run) -> None:
    shown = np.arange(len(run.rows))[:: -(-len(run.rows) // MAX_POINTS)]
    probability, threshold = run.probability[shown], run.predictor.threshold
    axes.fill_between(shown, 0, run.truth[shown], step="mid", color="0.85", linewidth=0, label="truth")
    axes.plot(shown, probability, linewidth=0.5, label="probability")
    axes.axhline(threshold, color="0.3", linestyle=":", label="threshold")
    axes.fill_between(shown, -0.1, -0.03, probability > threshold, step="mid", color="tab:red", label="predicted")
    axes.set(xlabel="row of the test part", ylim=(-0.12, 1.2), yticks=(0, 0.5, 1))
    axes.legend(fontsize=7, ncols=4, loc="upper right", frameon=False)


def save(runs: Sequence[Run], path: Path) -> None:
    figure = need("matplotlib.figure").Figure(figsize=(15, 2.7 * len(runs)), layout="constrained")
    for run, part in zip(runs, figure.subfigures(len(runs), squeeze=False)[:, 0], strict=True):
        task, model = run.predictor.task, run.predictor.model
        title = f"{printable(task.target)[:48]}: {model.objective}, history {model.history}"
        part.suptitle(title + ", with past misses" * task.past_misses, parse_math=False)
        *panels, last = part.subplots(1, 4, width_ratios=(1, 1, 1, 3))
        _curves(panels, run)
        _prediction(last, run)
    write_figure(figure, path)
