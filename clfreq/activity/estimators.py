"""The paper's three models, as estimators in scikit-learn's style that need numpy alone.

``X`` has one row for each time step, in order. Where a method takes ``rows``, it works on those rows of ``X`` only,
with one label for each, and the others serve as their history.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from clfreq.activity.machine import UNITS, Array, Machine, softmax
from clfreq.core.errors import InputError
from clfreq.system.extras import need

OBJECTIVES = {"discriminative": (1.0, 0.0), "hybrid": (1.0, 0.1), "cd": (0.0, 1.0)}  # the weights of the two losses
EPOCHS = 20
EPOCH_ROWS = 16384
BATCH_ROWS = 256
CHUNK_ROWS = 2048
WEIGHT_DECAY = 1e-3
LEAST_COUNT_SCALE = 0.1  # so that a rare opcode does not drown the others
MAX_CLASSES = 64
MAX_HIDDEN = 256
MAX_INPUTS = 256
MAX_WINDOW_VALUES = 4096
MAX_VALUE = 1e15

Model = TypeVar("Model", bound="CRBM")


def check_settings(model: CRBM, inputs: int) -> None:
    if model.units not in UNITS:
        raise InputError(f"units must be one of {', '.join(UNITS)}, not {model.units!r}")
    if not 1 <= model.hidden <= MAX_HIDDEN:
        raise InputError(f"a model has 1 to {MAX_HIDDEN} hidden units, not {model.hidden}")
    if inputs > MAX_INPUTS:
        raise InputError(f"a model has up to {MAX_INPUTS} inputs, not {inputs}")
    if not 0 <= model.history < MAX_WINDOW_VALUES // inputs:
        longest = MAX_WINDOW_VALUES // inputs - 1
        raise InputError(f"with {inputs} inputs the history can be 0 to {longest}, not {model.history}")
    if model.epochs < 1 or not 0 < model.learning_rate <= 1:
        raise InputError("epochs must be at least 1, and learning_rate above 0 and at most 1")


class CRBM:
    """A conditional RBM: a model of the present step given the ``history`` steps before it."""

    def __init__(
        self,
        hidden: int = 15,
        history: int = 10,
        units: str = "real",
        epochs: int = EPOCHS,
        learning_rate: float = 0.01,
        seed: int = 0,
    ) -> None:
        self.hidden, self.history, self.units = hidden, history, units
        self.epochs, self.learning_rate, self.seed = epochs, learning_rate, seed

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self: Model, **params: Any) -> Model:
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(f"{type(self).__name__} has no parameter {min(unknown)}")
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.get_params().items())})"

    def __sklearn_tags__(self) -> Any:
        utils, labelled = need("sklearn.utils"), isinstance(self, DCRBM)
        return utils.Tags(
            estimator_type="classifier" if labelled else None,
            target_tags=utils.TargetTags(required=labelled),
            classifier_tags=utils.ClassifierTags() if labelled else None,
        )

    def fit(
        self: Model,
        X: ArrayLike,
        y: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        on_epoch: Callable[[], object] | None = None,
    ) -> Model:
        """Train afresh. During ``on_epoch`` the model is what it would be if that epoch were the last."""
        vars(self).pop("machine_", None)
        steps, chosen, labels = self._absorb(X, y, rows, np.unique(np.asarray(0 if y is None else y)))
        windows, flat = self.machine_.windows(steps), self.machine_.theta.flat
        batch, latest = min(max(len(chosen) // 64, 8), BATCH_ROWS), flat.copy()
        for _ in range(self.epochs):
            flat[:], total = latest, np.zeros_like(flat)
            order = self._random.choice(len(chosen), min(len(chosen), EPOCH_ROWS), replace=False)
            batches = np.array_split(order, max(1, len(order) // batch))
            for part in batches:
                self._step(windows[chosen[part]], labels[part])
                total += flat
            latest[:] = flat
            flat[:] = total / len(batches)  # the mean over an epoch is steadier than its last step
            if on_epoch:
                on_epoch()
        return self

    def partial_fit(
        self: Model,
        X: ArrayLike,
        y: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        classes: ArrayLike = (0, 1),
    ) -> Model:
        """One step for every 256 rows or fewer. ``classes`` counts on the first call only."""
        steps, chosen, labels = self._absorb(X, y, rows, classes)
        windows = self.machine_.windows(steps)
        for start in range(0, len(chosen), BATCH_ROWS):
            self._step(windows[chosen[start : start + BATCH_ROWS]], labels[start : start + BATCH_ROWS])
        return self

    def transform(self, X: ArrayLike, rows: ArrayLike | None = None) -> Array:
        """The probability of each hidden unit, given the step and its history."""
        return np.concatenate([self._hidden(windows) for windows in self._chunks(X, rows)])

    def reconstruct(self, X: ArrayLike, rows: ArrayLike | None = None) -> Array:
        """The expected step, given its history and the hidden units that it excites."""
        parts = [self.machine_.visible_given(windows, self._hidden(windows)) for windows in self._chunks(X, rows)]
        return np.concatenate(parts)

    def free_energy(self, X: ArrayLike, rows: ArrayLike | None = None) -> Array:
        """One column for each class; a CRBM has one."""
        return np.concatenate([self.machine_.free_energies(windows).T for windows in self._chunks(X, rows)])

    def _hidden(self, windows: Array) -> Array:
        machine = self.machine_
        drive = machine.drive(windows)
        weights = softmax(-machine.label_energies(drive), axis=0)
        result: Array = (weights[..., None] * machine.hidden_given(drive, np.arange(len(weights))[:, None])).sum(0)
        return result

    def _loss_weights(self) -> tuple[float, float]:
        return OBJECTIVES["cd"]

    def _encode(self, y: ArrayLike | None, count: int, classes: ArrayLike) -> tuple[Array, int]:
        """Each row's label as an index, and the number of labels."""
        return np.zeros(count, int), 1

    def _check(self, X: ArrayLike, rows: ArrayLike | None) -> tuple[Array, Array]:
        steps = np.asarray(X)
        if steps.ndim != 2 or not steps.size or steps.dtype.kind not in "biuf":
            raise InputError("X must be a table of numbers with one row for each time step")
        if hasattr(self, "machine_") and steps.shape[1] != self.machine_.inputs:
            raise InputError(f"X has {steps.shape[1]} columns, but the model has {self.machine_.inputs}")
        low, high = float(steps.min()), float(steps.max())
        if not -MAX_VALUE <= low <= high <= MAX_VALUE:
            raise InputError(f"X holds a value that is not a number, or is beyond {MAX_VALUE:g}")
        if self.units != "real" and (low < 0 or (steps.dtype.kind == "f" and (steps != np.rint(steps)).any())):
            raise InputError(f"X holds a {'negative' if low < 0 else 'fractional'} count")
        if self.units == "binary" and high > 1:
            raise InputError("X holds a value above 1, but the units are binary")
        chosen = np.arange(len(steps)) if rows is None else np.atleast_1d(rows)
        if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
            raise InputError("rows must be a list of row numbers")
        if not -len(steps) <= chosen.min() <= chosen.max() < len(steps):
            raise InputError(f"rows names a row that is not among the {len(steps)} of X")
        return steps, chosen

    def _chunks(self, X: ArrayLike, rows: ArrayLike | None) -> Iterator[Array]:
        if not hasattr(self, "machine_"):
            raise InputError("the model is not fitted: call fit or partial_fit first")
        steps, chosen = self._check(X, rows)
        windows = self.machine_.windows(steps)
        return (windows[chosen[start : start + CHUNK_ROWS]] for start in range(0, len(chosen), CHUNK_ROWS))

    def _start(self, inputs: int, labels: int) -> None:
        check_settings(self, inputs)
        self.machine_ = Machine(self.units, inputs, self.history, self.hidden, labels)
        self._random, theta = np.random.default_rng(self.seed), self.machine_.theta
        theta.BW[:] = self._random.normal(0, len(theta.BW) ** -0.5, theta.BW.shape)
        theta.U[:] = self._random.normal(0, 0.5, theta.U.shape)
        self._moments, self._steps = np.zeros((2, len(theta.flat)), theta.flat.dtype), 0
        self._sums, self._seen = np.zeros((2, inputs)), 0

    def _absorb(
        self, X: ArrayLike, y: ArrayLike | None, rows: ArrayLike | None, classes: ArrayLike
    ) -> tuple[Array, Array, Array]:
        """Check training data, and add its rows to the mean and the scale of the inputs."""
        steps, chosen = self._check(X, rows)
        labels, count = self._encode(y, len(chosen), classes)
        if not hasattr(self, "machine_"):
            self._start(steps.shape[1], count)
        for start in range(0, len(chosen), CHUNK_ROWS):
            part = steps[chosen[start : start + CHUNK_ROWS]].astype(float)
            self._sums += part.sum(axis=0), (part * part).sum(axis=0)
        self._seen += len(chosen)
        mean, square = self._sums / self._seen
        spread = np.sqrt(np.maximum(square - mean * mean, 1e-6 * square))
        self.machine_.mean[:] = mean
        if self.units == "real":
            self.machine_.scale[:] = np.where(spread > 1 / MAX_VALUE, spread, 1)
        else:
            self.machine_.scale[:] = np.maximum(spread, LEAST_COUNT_SCALE)
        return steps, chosen, labels

    def _step(self, windows: Array, labels: Array) -> None:
        """Adam, with weight decay on the connections."""
        machine, (first, second) = self.machine_, self._moments
        gradient = machine.differentiate(windows, labels, *self._loss_weights(), self._random)
        machine.gradient.BW += WEIGHT_DECAY * machine.theta.BW
        self._steps += 1
        first += 0.1 * (gradient - first)
        second += 0.01 * (gradient * gradient - second) + 1e-20
        rate = self.learning_rate * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        machine.theta.flat -= rate * first / (np.sqrt(second) + 1e-7)


class DCRBM(CRBM):
    """A CRBM with a label, which classifies a step by the least free energy."""

    _estimator_type = "classifier"

    def __init__(
        self,
        hidden: int = 15,
        history: int = 10,
        units: str = "real",
        objective: str = "discriminative",
        epochs: int = EPOCHS,
        learning_rate: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__(hidden, history, units, epochs, learning_rate, seed)
        self.objective = objective

    def predict_proba(self, X: ArrayLike, rows: ArrayLike | None = None) -> Array:
        """One column for each of ``classes_``."""
        parts = [self.machine_.label_energies(self.machine_.drive(windows)) for windows in self._chunks(X, rows)]
        return softmax(-np.concatenate(parts, axis=1).astype(float), axis=0).T

    def predict(self, X: ArrayLike, rows: ArrayLike | None = None) -> Array:
        likeliest = self.predict_proba(X, rows).argmax(axis=1)
        result: Array = self.classes_[likeliest]
        return result

    def score(self, X: ArrayLike, y: ArrayLike, rows: ArrayLike | None = None) -> float:
        """Accuracy."""
        return float(np.mean(self.predict(X, rows) == np.asarray(y)))

    def _loss_weights(self) -> tuple[float, float]:
        if self.objective not in OBJECTIVES:
            raise InputError(f"objective must be one of {', '.join(OBJECTIVES)}, not {self.objective!r}")
        return OBJECTIVES[self.objective]

    def _encode(self, y: ArrayLike | None, count: int, classes: ArrayLike) -> tuple[Array, int]:
        if y is None or np.atleast_1d(y).shape != (count,):
            raise InputError(f"y must hold one label for each of the {count} rows")
        if not hasattr(self, "machine_"):
            self.classes_: Array = np.unique(np.asarray(classes))
        if not 2 <= len(self.classes_) <= MAX_CLASSES:
            raise InputError(f"a model has 2 to {MAX_CLASSES} classes, not {len(self.classes_)}")
        matches = np.atleast_1d(y)[:, None] == self.classes_
        if not matches.any(axis=1).all():
            raise InputError(f"y holds a label that is not among the classes {self.classes_.tolist()}")
        return matches.argmax(axis=1), len(self.classes_)


class CountDCRBM(DCRBM):
    """A DCRBM whose steps are histograms of counts, with constrained Poisson visible units."""

    def __init__(
        self,
        hidden: int = 15,
        history: int = 10,
        objective: str = "discriminative",
        epochs: int = EPOCHS,
        learning_rate: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__(hidden, history, "count", objective, epochs, learning_rate, seed)
