"""What the RBMs are compared with: scikit-learn's models, untuned, with balanced class weights."""

import warnings
from typing import Any

import numpy as np

from clfreq.activity.machine import Array, Machine
from clfreq.system.extras import need

SVM_ROWS = 6000
SVM_ITERATIONS = 100_000
LOGISTIC_VALUES = 15_000_000
CHUNK_ROWS = 2048


def _sample(rows: Array, labels: Array, count: int, seed: int) -> Array:
    """At most about ``count`` rows, with both classes among them."""
    drawn = np.random.default_rng(seed).choice(rows, min(count, len(rows)), replace=False)
    return np.union1d(drawn, rows[[labels[rows].argmin(), labels[rows].argmax()]])


def _shrink(inputs: Array, rows: Array) -> Array:
    """Columns of large numbers are brought to unit spread, without which these solvers stall."""
    sample = inputs[rows].astype(float)
    large = sample.max(axis=0) > 4
    centre, spread = np.where(large, sample.mean(axis=0), 0), np.where(large, np.maximum(sample.std(axis=0), 1), 1)
    result: Array = (inputs - centre.astype(np.float32)) / spread.astype(np.float32)
    return result


def _fit(model: Any, *data: Array) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", need("sklearn.exceptions").ConvergenceWarning)
        return model.fit(*data)


def svm(kernel: str, inputs: Array, labels: Array, train: Array, test: Array, seed: int) -> Array:
    """The paper's baseline, which sees one step. Equal rows are merged into one with their weight."""
    rows = _sample(train, labels, SVM_ROWS, seed)
    inputs = _shrink(inputs, rows)
    merged, counts = np.unique(np.column_stack((inputs[rows], labels[rows])), axis=0, return_counts=True)
    steps, truth = merged[:, :-1].astype(float), merged[:, -1].astype(int)
    weights = counts * len(rows) / (2 * np.bincount(truth, counts)[truth])
    gamma = 1 / (inputs.shape[1] * (float(inputs[rows].var()) or 1))
    model = _fit(need("sklearn.svm").SVC(kernel=kernel, gamma=gamma, max_iter=SVM_ITERATIONS), steps, truth, weights)
    asked = np.ascontiguousarray(inputs[test])
    _, first, where = np.unique(asked.view(f"V{asked[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    kernels = need("sklearn.metrics.pairwise").pairwise_kernels
    margins = [  # as model.predict, but by matrix products
        kernels(part, model.support_vectors_, kernel, filter_params=True, gamma=gamma, coef0=0) @ model.dual_coef_[0]
        for part in np.array_split(asked[first].astype(float), 1 + len(first) // CHUNK_ROWS)
    ]
    result: Array = (np.concatenate(margins) + model.intercept_[0] > 0)[where]
    return result


def logistic(history: int, inputs: Array, labels: Array, train: Array, test: Array, seed: int) -> Array:
    rows = _sample(train, labels, LOGISTIC_VALUES // (inputs.shape[1] * (history + 1)), seed)
    windows = Machine("real", inputs.shape[1], history, 1, 1).windows(_shrink(inputs, rows))
    model = _fit(need("sklearn.linear_model").LogisticRegression(class_weight="balanced"), windows[rows], labels[rows])
    return np.concatenate([model.predict(windows[part]) for part in np.array_split(test, 1 + len(test) // CHUNK_ROWS)])
