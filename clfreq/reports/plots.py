"""Pictures of predicted against measured Pareto fronts."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.core.errors import InputError, printable
from clfreq.model.curve import Floats, Mask
from clfreq.model.pareto import pareto_set
from clfreq.system.extras import need
from clfreq.system.files import write_atomically

FORMATS = ("png", "svg", "pdf")
MAX_PANELS = 200


@dataclass(frozen=True)
class Panel:
    """Rows of speedup and energy, one for each clock pair. Measured ones are NaN where there is no measurement."""

    title: str
    predicted: Floats
    front: Mask
    measured: Floats


def check(path: Path) -> None:
    """Fail before the work that the plot is of."""
    if path.suffix.lower()[1:] not in FORMATS:
        raise InputError(f"cannot plot to {path}: name a .png, .svg or .pdf file")
    need("matplotlib.figure")


def _draw(axes: Any, panel: Panel) -> None:
    def line(points: Floats, *style: str, **keys: Any) -> None:
        axes.plot(*points[points[:, 0].argsort()].T, *style, **keys)

    known = np.isfinite(panel.measured).all(axis=1)
    measured = panel.measured[known]
    line(panel.predicted, ".", color="lightblue", markersize=2, label="predicted")
    line(panel.predicted[panel.front], "--", color="tab:blue", label="predicted front")
    if known.any():
        line(measured, ".", color="0.6", markersize=3, label="measured")
        line(measured[pareto_set(*measured.T)], "-", color="black", linewidth=1, label="measured front")
        line(panel.measured[panel.front & known], "x", color="tab:red", markersize=4, label="predicted set, measured")
    axes.plot(1, 1, "+", color="black", markersize=10, label="stock")
    axes.set_ylim(top=min(axes.get_ylim()[1], 2))
    axes.set_title(printable(panel.title)[:48], fontsize=9, parse_math=False)


def save(panels: Sequence[Panel], path: Path) -> None:
    check(path)
    if len(panels) > MAX_PANELS:
        raise InputError(f"a plot holds up to {MAX_PANELS} kernels, not {len(panels)}")
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    width, height = max(3.2 * columns, 6) + 0.8, max(2.6 * rows, 4) + 1.4
    figure = need("matplotlib.figure").Figure(figsize=(width, height))
    figure.subplots_adjust(0.8 / width, 0.7 / height, 1 - 0.2 / width, 1 - 0.9 / height, 0.22, 0.35)
    legend: dict[str, Any] = {}
    for index, panel in enumerate(panels, 1):
        _draw(axes := figure.add_subplot(rows, columns, index), panel)
        legend.update(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend.keys(), loc="upper center", ncols=3, frameon=False, fontsize=9)
    figure.supxlabel("speedup over stock", y=0.1 / height)
    figure.supylabel("energy relative to stock", x=0.1 / width)
    write_figure(figure, path)


def write_figure(figure: Any, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lower()[1:])
    try:
        write_atomically(path, picture.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
