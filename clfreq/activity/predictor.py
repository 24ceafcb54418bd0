"""A fitted model with its task and its threshold: how it is trained, and its file."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clfreq.activity.estimators import DCRBM
from clfreq.activity.machine import Array
from clfreq.activity.scores import best_threshold, both_classes, cross_entropy, scores
from clfreq.activity.task import MAX_WINDOW, PAST_MISS_INPUTS, Spans, Task, rows_of, split
from clfreq.core.errors import InputError
from clfreq.model import store

KIND = "activity"
FIT_PERCENT = 75  # of the training part; the rest chooses the number of epochs
SAMPLE_ROWS = 4096
MCC_NOISE = 0.03

Curve = list[dict[str, float]]  # scores on the validation rows, by epoch


@dataclass(frozen=True)
class Predictor:
    task: Task
    model: DCRBM
    threshold: float

    def probability(self, inputs: Array, rows: Array | None = None) -> Array:
        return self.model.predict_proba(inputs, rows)[:, 1]

    def save(self, path: Path) -> None:
        machine, task = self.model.machine_, self.task
        arrays = {
            **{"target": task.target, "columns": task.columns, "window": task.window},
            **{"above": [] if task.above is None else [task.above], "past_misses": task.past_misses},
            **{name: getattr(self.model, name) for name in ("hidden", "history", "units", "objective")},
            **{"threshold": self.threshold, "mean": machine.mean, "scale": machine.scale},
        }
        store.save(path, KIND, {**arrays, "parameters": machine.theta.flat})


def load_predictor(path: Path) -> Predictor:
    kind, arrays = store.load(path)
    if kind != KIND:
        raise InputError(f"{path} is not an activity model: clfreq activity train writes those")
    try:
        task = Task(
            str(arrays["target"].item()),
            tuple(map(str, arrays["columns"])),
            int(arrays["window"].item()),
            next(map(float, arrays["above"]), None),
            bool(arrays["past_misses"].item()),
        )
        model = DCRBM(**{name: arrays[name].item() for name in ("hidden", "history", "units", "objective")})
        model.partial_fit(np.zeros((1, len(task.columns) + PAST_MISS_INPUTS * task.past_misses)), [0])  # gives it shape
        machine = model.machine_
        for name, own in {"parameters": machine.theta.flat, "mean": machine.mean, "scale": machine.scale}.items():
            own[:] = arrays[name].reshape(own.shape)
        if not (machine.scale > 0).all() or not 0 <= task.window <= MAX_WINDOW:
            raise ValueError("a scale or the window is out of range")
        return Predictor(task, model, float(arrays["threshold"].item()))
    except (KeyError, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _sample(inputs: Array, rows: Array, history: int) -> tuple[Array, Array, Array]:
    """Evenly spaced rows; a table of only these and their histories; and where they are in that."""
    rows = rows[:: -(-len(rows) // SAMPLE_ROWS)]
    needed = np.unique(np.maximum(rows[:, None] - np.arange(history + 1), 0))
    return rows, inputs[needed], np.searchsorted(needed, rows)


def _validate(
    model: DCRBM, inputs: Array, labels: Array, early: Array, late: Array, tick: Callable[[], object], detail: bool
) -> Curve:
    curve: Curve = []
    early_rows, *seen = _sample(inputs, early, model.history)
    late_rows, steps, where = _sample(inputs, late, model.history)
    truth = labels[late_rows]

    def measure() -> None:
        threshold = best_threshold(model.predict_proba(*seen)[:, 1], labels[early_rows])
        probability = model.predict_proba(steps, where)[:, 1]
        curve.append({**scores(probability > threshold, truth), "cross_entropy": cross_entropy(probability, truth)})
        if detail:
            curve[-1]["reconstruction"] = float(np.mean((model.reconstruct(steps, where) - steps[where]) ** 2))
        tick()

    if both_classes(truth):
        model.fit(inputs, labels[early], early, measure)
    return curve


def train_predictor(
    task: Task,
    settings: DCRBM,
    inputs: Array,
    labels: Array,
    spans: Spans,
    advance: Callable[[float], object],
    detail: bool = False,
) -> tuple[Predictor, Curve]:
    """Fit to the spans. ``advance`` is told of each share of the work done; the shares sum to one.

    A first fit, to the early part of each span, is scored on the late part after every epoch. The second, to all rows,
    runs up to the last epoch that was about as good as the best; to the end if a part has only one class.
    """
    known, model, share = len(labels) - task.window, copy.copy(settings), 0.5 / settings.epochs
    rows, early, late = (rows_of(part, known) for part in (spans, *split(spans, FIT_PERCENT, task.window)))
    curve: Curve = []
    if both_classes(labels[early]) and both_classes(labels[late]):
        curve = _validate(model, inputs, labels, early, late, lambda: advance(share), detail)
    if curve:
        mcc = np.array([point["mcc"] for point in curve])
        model.epochs = int(np.flatnonzero(mcc >= mcc.max() - MCC_NOISE)[-1]) + 1
    model.fit(inputs, labels[rows], rows, lambda: advance((1 - share * len(curve)) / model.epochs))
    return Predictor(task, model, best_threshold(model.predict_proba(inputs, rows)[:, 1], labels[rows])), curve
