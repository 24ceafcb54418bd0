"""The energy of a discriminative conditional RBM, its conditionals and its gradients.

A *window* is one row that holds the past steps, oldest first, and then the present step v. Every step in it is
standardised, z = (v − mean) / scale, which changes the parameters but not the family of distributions. With
c = a + past·A and d = b + past·B, the energy of hidden units h and a label y is

    E(v, h, y | past) = G(v) − h·(d + z·W + U[y]) − s[y]

    real     G = Σ z²/2 − z·c        z | h is normal around c + W·h, with unit variance
    binary   G = −v·c                v | h is Bernoulli, with log-odds c + W·h / scale
    count    G = Σ log v! − v·c      v | h is Poisson, with log-rates c + W·h / scale, constrained to the total of v

A machine with one label is the plain CRBM.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
UNITS = ("real", "binary", "count")


def sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


def softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log(1 + np.exp(-np.minimum(np.abs(x), 40)))
    return result


def softmax(x: Array, axis: int) -> Array:
    weights: Array = np.exp(np.maximum(x - x.max(axis=axis, keepdims=True), -60))  # subnormal numbers are slow
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


class Parameters:
    """Views of one flat vector, so that an optimiser's step is a few operations on the whole."""

    def __init__(self, inputs: int, history: int, hidden: int, labels: int, dtype: Any = np.float32) -> None:
        past = inputs * history
        self.shapes = [(past + inputs, hidden), (past, inputs), (labels, hidden), (inputs,), (hidden,), (labels,)]
        self.flat: Array = np.zeros(sum(map(math.prod, self.shapes)), dtype)
        self._make_views()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._make_views()  # a deep copy has turned them into arrays of their own

    def _make_views(self) -> None:
        parts = np.split(self.flat, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]]))
        self.BW, self.A, self.U, self.a, self.b, self.s = (
            part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)
        )
        self.W = self.BW[len(self.A) :]


class Machine:
    def __init__(self, units: str, inputs: int, history: int, hidden: int, labels: int, dtype: Any = np.float32):
        self.units, self.inputs, self.history, self.past = units, inputs, history, inputs * history
        self.theta = Parameters(inputs, history, hidden, labels, dtype)
        self.gradient = Parameters(inputs, history, hidden, labels, dtype)
        self.mean: Array = np.zeros(inputs, dtype)
        self.scale: Array = np.ones(inputs, dtype)

    def standardise(self, v: Array) -> Array:
        z: Array = np.subtract(v, self.mean, dtype=self.mean.dtype)
        z /= self.scale
        return z

    def windows(self, steps: Array) -> Array:
        """A view with the window of each step, which costs no memory. Steps before the first count as average."""
        padded = np.concatenate((np.zeros((self.history, self.inputs), self.mean.dtype), self.standardise(steps)))
        strides = self.mean.nbytes, self.mean.itemsize
        return np.ndarray((len(steps), self.past + self.inputs), padded.dtype, padded.ravel(), 0, strides)

    def present(self, windows: Array) -> Array:
        """The v of each window, in its own units."""
        v: Array = windows[:, self.past :] * self.scale + self.mean
        return v if self.units == "real" else np.abs(np.rint(v))

    def drive(self, windows: Array) -> Array:
        """d + z·W: the input of the hidden units, less the label's."""
        result: Array = windows @ self.theta.BW + self.theta.b
        return result

    def visible_bias(self, windows: Array) -> Array:
        result: Array = windows[:, : self.past] @ self.theta.A + self.theta.a
        return result

    def label_energies(self, drive: Array) -> Array:
        """Free energies less G, which no label changes: one row for each label."""
        ones = np.ones(drive.shape[1], drive.dtype)
        result: Array = -self.theta.s[:, None] - softplus(drive + self.theta.U[:, None]) @ ones
        return result

    def free_energies(self, windows: Array) -> Array:
        """−log Σ_h exp(−E): one row for each label."""
        c = self.visible_bias(windows)
        if self.units == "real":
            z = windows[:, self.past :]
            own = z * (z / 2 - c)
        else:
            v = self.present(windows)
            values, where = np.unique(v, return_inverse=True)
            own = np.array([math.lgamma(value + 1) for value in values])[where.reshape(v.shape)] - v * c
        result: Array = own.sum(axis=1) + self.label_energies(self.drive(windows))
        return result

    def hidden_given(self, drive: Array, labels: Array) -> Array:
        """p(h = 1 | v, y, past)."""
        return sigmoid(drive + self.theta.U[labels])

    def label_given(self, hidden: Array) -> Array:
        """p(y | h): one row for each label."""
        return softmax(self.theta.U @ hidden.T + self.theta.s[:, None], axis=0)

    def visible_given(self, windows: Array, hidden: Array) -> Array:
        """The mean of v given h and the past."""
        bias, top_down = self.visible_bias(windows), hidden @ self.theta.W.T
        mean: Array
        if self.units == "real":
            mean = (bias + top_down) * self.scale + self.mean
        elif self.units == "binary":
            mean = sigmoid(bias + top_down / self.scale)
        else:
            mean = softmax(bias + top_down / self.scale, axis=1) * self.present(windows).sum(axis=1, keepdims=True)
        return mean

    def reconstruct(self, windows: Array, hidden: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """One Gibbs step: draws h from its probabilities, then v and y given h."""
        dtype = self.mean.dtype
        hidden = (random.random(hidden.shape, np.float32) < hidden).astype(dtype)
        mean = self.visible_given(windows, hidden)
        v: Array
        if self.units == "real":
            v = mean + self.scale * random.standard_normal(mean.shape)
        elif self.units == "binary":
            v = random.random(mean.shape) < mean
        else:  # Poisson counts with a given total are multinomial
            shares = mean.astype(float) + 1e-30
            totals = shares.sum(axis=1)
            v = random.multinomial(np.rint(totals).astype(np.int64), shares / totals[:, None])
        labels = (self.label_given(hidden).cumsum(axis=0)[:-1] < random.random(len(v))).sum(axis=0)
        return v.astype(dtype), labels

    def differentiate(
        self,
        windows: Array,
        labels: Array,
        discriminative: float,
        generative: float,
        random: np.random.Generator,
    ) -> Array:
        """The gradient of the mean of a weighted sum of two losses.

        The discriminative one is −log p(y | v, past). The generative one is contrastive divergence: the free energy
        of the data less that of its reconstruction, which is held fixed.
        """
        theta, gradient, dtype = self.theta, self.gradient, self.mean.dtype
        drive, each = self.drive(windows), np.arange(len(theta.s))[:, None]
        truth = (labels == each).astype(dtype)
        gradient.flat[:] = 0
        by_drive = np.zeros_like(drive)
        if discriminative:
            excess = (softmax(-self.label_energies(drive), axis=0) - truth) * (discriminative / len(labels))
            hiddens = sigmoid(drive + theta.U[:, None])
            by_drive += np.einsum("kn,knh->nh", excess, hiddens)
            gradient.U += (excess[:, None] @ hiddens)[:, 0]
            gradient.s += excess.sum(axis=1)
        if generative:
            weight, hidden = generative / len(labels), self.hidden_given(drive, labels)
            v, drawn_labels = self.reconstruct(windows, hidden, random)
            change = self.standardise(v) - windows[:, self.past :]
            drawn_hidden = self.hidden_given(drive + change @ theta.W, drawn_labels)
            drawn = (drawn_labels == each).astype(dtype)
            by_bias = weight * (change if self.units == "real" else change * self.scale)
            by_drive += weight * (drawn_hidden - hidden)
            gradient.W += weight * (change.T @ drawn_hidden)
            gradient.A += windows[:, : self.past].T @ by_bias
            gradient.a += by_bias.sum(axis=0)
            gradient.U += weight * (drawn @ drawn_hidden - truth @ hidden)
            gradient.s += weight * (drawn - truth).sum(axis=1)
        gradient.BW += windows.T @ by_drive
        gradient.b += by_drive.sum(axis=0)
        return gradient.flat
