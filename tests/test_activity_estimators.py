import subprocess
import sys

import numpy as np
import pytest

from clfreq.activity import CRBM, DCRBM, CountDCRBM
from clfreq.core.errors import InputError


def stream(rows, seed=0):
    """The label is whether the step two before held the first of three opcodes."""
    X = np.random.default_rng(seed).multinomial(1, [0.4, 0.3, 0.3], rows)
    return X, np.roll(X[:, 0], 2)


@pytest.mark.parametrize("objective", ["discriminative", "hybrid", "cd"])
@pytest.mark.parametrize("units", ["real", "binary", "count"])
def test_every_model_learns_from_the_history(units, objective):
    model = DCRBM(history=2, units=units, objective=objective, epochs=8).fit(*stream(1500))
    assert model.score(*stream(500, seed=1)) > 0.95


def test_a_history_that_is_too_short_cannot():
    assert CountDCRBM(history=1, epochs=5).fit(*stream(1500)).score(*stream(500, seed=1)) < 0.7


@pytest.mark.parametrize(("units", "size"), [("count", 10**9), ("real", 1e-6), ("real", 1e9)])
def test_the_size_of_the_numbers_does_not_matter(units, size):
    (X, y), (later, truth) = stream(1500), stream(500, seed=1)
    model = DCRBM(history=2, units=units, objective="hybrid", epochs=8).fit((X + 3) * size, y)
    assert model.score((later + 3) * size, truth) > 0.95


def test_a_crbm_learns_which_step_follows():
    X = np.eye(4, dtype=int)[np.arange(1000) % 4] * 2
    model = CRBM(history=1, units="count", epochs=5).fit(X)
    assert np.abs(model.reconstruct(X) - X)[1:].max() < 0.3
    assert model.free_energy(X[[0, 1]], rows=[1]) < model.free_energy(X[[0, 3]], rows=[1]) - 2
    assert model.transform(X).shape == (1000, 15)


def test_the_class_with_the_least_free_energy_wins():
    X, _ = stream(900)
    names = np.array(["add", "load", "store"])[X.argmax(axis=1)]
    model = CountDCRBM(history=1, epochs=4).fit(X[:600], names[:600])
    weights = np.exp(-model.free_energy(X))
    assert model.predict_proba(X) == pytest.approx(weights / weights.sum(axis=1, keepdims=True), abs=1e-4)
    assert model.score(X, names[600:], rows=range(600, 900)) == 1


def test_a_row_depends_on_its_history_alone():
    X, y = stream(3000)
    model = CountDCRBM(history=3, epochs=1).fit(X, y)
    assert model.predict_proba(X[2497:2501], rows=[-1])[0] == pytest.approx(model.predict_proba(X)[2500], abs=1e-5)


def test_the_seed_decides_and_rows_left_out_do_not():
    X, y = stream(400)
    changed = np.concatenate((X[:300], 9 * X[300:]))
    first, again, other = (
        CountDCRBM(objective="cd", epochs=1, seed=seed).fit(steps, y[:300], rows=range(300)).predict_proba(X)
        for seed, steps in ((1, X), (1, changed), (2, X))
    )
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("model", [CountDCRBM(history=3), DCRBM(history=3)], ids=["count", "real"])
def test_online_learning_follows_a_change(model):
    X, y = stream(800)
    y[400:] = 1 - y[400:]
    model.partial_fit(X[:1], y[:1])
    right = []
    for now in range(1, 800):
        recent = X[max(0, now - 3) : now + 1]
        right.append(model.predict(recent, rows=[-1])[0] == y[now])
        model.partial_fit(recent, [y[now]], rows=[-1])
    assert np.mean(right[200:399]) > 0.95 and np.mean(right[400:410]) < 0.5 and np.mean(right[600:]) > 0.95


def test_online_use_imports_numpy_alone():
    code = """
import sys
from clfreq.activity import CountDCRBM
CountDCRBM().partial_fit([[1, 2]], [1]).predict_proba([[1, 2]])
sys.exit(" ".join({"sklearn", "scipy", "matplotlib", "rich"} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scikit_learn_can_search_over_it():
    selection = pytest.importorskip("sklearn.model_selection")
    search = selection.GridSearchCV(CountDCRBM(epochs=3), {"history": [0, 2]}, cv=selection.TimeSeriesSplit(2))
    assert search.set_params(scoring="roc_auc").fit(*stream(600)).best_params_ == {"history": 2}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: CountDCRBM().fit([[1], [-1]], [0, 1]), "negative count"),
        (lambda: CountDCRBM().fit([[1], [0.5]], [0, 1]), "fractional count"),
        (lambda: DCRBM(units="binary").fit([[1], [2]], [0, 1]), "binary"),
        (lambda: DCRBM().fit([[1], [np.nan]], [0, 1]), "not a number"),
        (lambda: DCRBM().fit([[1], [2]], [1, 1]), "2 to 64 classes, not 1"),
        (lambda: DCRBM().fit([[1], [2]], [0, 1, 1]), "one label for each"),
        (lambda: DCRBM(objective="best").fit([[1], [2]], [0, 1]), "objective must be"),
        (lambda: DCRBM(history=5000).fit([[1], [2]], [0, 1]), "history can be 0 to 4095"),
        (lambda: DCRBM().partial_fit([[1]], [2]), "not among the classes"),
        (lambda: DCRBM().partial_fit([[1]], [1], rows=[1]), "not among the 1"),
        (lambda: DCRBM().partial_fit([[1]], [1]).predict([[1, 2]]), "has 2 columns"),
        (lambda: DCRBM().predict([[1]]), "not fitted"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
