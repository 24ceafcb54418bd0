"""The paper's table: every model trained on the early part of a trace, and scored on the late part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clfreq.activity import baselines
from clfreq.activity.estimators import DCRBM
from clfreq.activity.machine import Array
from clfreq.activity.predictor import Curve, Predictor, train_predictor
from clfreq.activity.scores import both_classes, scores
from clfreq.activity.task import Spans, Task, rows_of, split
from clfreq.core.errors import InputError

TRAIN_PERCENT = 70

Result = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One RBM's training and its test, for drawing."""

    predictor: Predictor
    curve: Curve
    rows: Array
    probability: Array
    truth: Array


def model_name(model: DCRBM) -> str:
    return "count-dcrbm" if model.units == "count" else "dcrbm"


def one_class(labels: Array, part: str) -> str | None:
    """Why these labels are of no use, if so."""
    if both_classes(labels):
        return None
    return f"{part} has a single class: an event falls in {'every' if labels.any() else 'no'} window"


@dataclass(frozen=True)
class Evaluation:
    models: Sequence[DCRBM]
    spans: Spans
    with_scikit_learn: bool
    keep_runs: bool

    def parts(self, task: Task) -> tuple[Spans, Array, Array]:
        """The training spans, their rows, and the test rows."""
        early, late = split(self.spans, TRAIN_PERCENT, task.window)
        train, test = (rows_of(part, self.spans[-1][1] - task.window) for part in (early, late))
        if not len(test) or not len(train):
            what = "trace is" if len(self.spans) == 1 else "launches are"
            raise InputError(f"the {what} too short to leave a test part after a gap of {task.window} rows")
        return early, train, test

    def run(
        self, task: Task, counts: Array, events: Array, advance: Callable[[float], object]
    ) -> tuple[list[Result], list[Run]]:
        """``advance`` is told of each share of the work done."""
        inputs, labels = task.inputs(counts, events), task.labels(events)
        early, train, test = self.parts(task)
        untestable = one_class(labels[test], "the test part")
        reason = untestable or one_class(labels[train], "the training part")

        def result(name: str, history: int | None, predicted: Array | None, objective: str | None = None) -> Result:
            return {
                **{"model": name, "target": task.target, "history": history, "objective": objective},
                "past_misses": task.past_misses or name == "persistence",
                **(dict.fromkeys(("mcc", "f1", "accuracy")) if predicted is None else scores(predicted, labels[test])),
                "not_scorable": reason if predicted is None else None,
            }

        results, runs = [], []
        for model in self.models:
            predicted = None
            if reason:
                advance(1 / len(self.models))
            else:
                fitted, curve = train_predictor(
                    task, model, inputs, labels, early, lambda share: advance(share / len(self.models)), self.keep_runs
                )
                probability = fitted.probability(inputs, test)
                predicted = probability > fitted.threshold
                if self.keep_runs:
                    runs.append(Run(fitted, curve, test, probability, labels[test]))
            results.append(result(model_name(model), model.history, predicted, model.objective))
        for name, history, method, setting in self._baselines(task):
            predicted = None if reason else method(setting, inputs, labels, train, test, self.models[0].seed)
            results.append(result(name, history, predicted))
        if not task.past_misses:
            results.append(result("persistence", None, None if untestable else task.persistence(events)[test]))
        return results, runs

    def _baselines(self, task: Task) -> Iterator[tuple[str, int, Callable[..., Array], object]]:
        if self.with_scikit_learn:
            for kernel in () if task.past_misses else ("poly", "rbf"):
                yield f"svm-{kernel}", 0, baselines.svm, kernel
            for history in dict.fromkeys(model.history for model in self.models):
                yield "logistic", history, baselines.logistic, history
