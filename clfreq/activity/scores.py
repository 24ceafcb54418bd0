"""Scores of yes-or-no predictions."""

import math

import numpy as np

from clfreq.activity.machine import Array


def both_classes(truth: Array) -> bool:
    return bool(truth.any() and not truth.all())


def scores(predicted: Array, truth: Array) -> dict[str, float]:
    """For a truth with both classes. A prediction that never changes has an MCC of 0."""
    rows, said, real, hits = len(truth), int(predicted.sum()), int(truth.sum()), int((predicted & truth).sum())
    return {
        "mcc": (hits * rows - said * real) / math.sqrt(max(said * (rows - said) * real * (rows - real), 1)),
        "f1": 2 * hits / (said + real),
        "accuracy": (rows - said - real + 2 * hits) / rows,
    }


def best_threshold(probability: Array, truth: Array) -> float:
    """The probability above which saying yes gives the highest MCC; 1 where all probabilities are the same."""
    order = np.argsort(-probability)
    falling, rows, real = probability[order], float(len(truth)), float(truth.sum())
    said = np.flatnonzero(falling[1:] < falling[:-1]) + 1
    if not len(said):
        return 1.0
    mcc = (np.cumsum(truth[order])[said - 1] * rows - said * real) / np.sqrt(said * (rows - said))
    best = said[mcc.argmax()]
    return float(falling[best - 1] + falling[best]) / 2


def cross_entropy(probability: Array, truth: Array) -> float:
    return float(-np.log(np.maximum(np.where(truth, probability, 1 - probability), 1e-12)).mean())
