import numpy as np
import pytest
from made_up import write_sweep

from clfreq.core.features import shares
from clfreq.gpu import catalog
from clfreq.model import library
from clfreq.model.curve import grid
from clfreq.model.evidence import Evidence
from clfreq.model.paper import scale_clocks
from clfreq.model.pareto import front, pareto_set
from clfreq.training import paper, studies
from clfreq.training.sweeps import read_sweep

KERNEL = Evidence(shares({"gl_access": 1, "float_add": 4, "sf": 1}))


@pytest.fixture
def sweep(tmp_path):
    pytest.importorskip("imblearn")
    return read_sweep(write_sweep(tmp_path / "sweep", micro=6))


def test_stored_svrs_agree_with_scikit_learn(sweep, tmp_path):
    data = paper.training_set(sweep)
    svrs = paper.fit_svrs(data)
    paper.export(sweep.table.name, data, *svrs).save(tmp_path / "paper.npz")
    model, clocks = library.load(tmp_path / "paper.npz"), scale_clocks(grid(sweep.table), data.low, data.high)
    for features in np.random.RandomState(0).dirichlet(np.ones(10), 5):
        inputs = np.column_stack((np.tile(features, (len(clocks), 1)), clocks))
        for ours, svr in zip(model.regress(features, sweep.table), svrs, strict=True):
            assert ours == pytest.approx(svr.predict(inputs), abs=1e-6)


def test_smote_changes_nothing_where_memory_clocks_are_covered_alike(sweep):
    assert np.array_equal(paper.training_set(sweep, True).inputs, paper.training_set(sweep, False).inputs)


def test_smote_fills_a_thinned_memory_clock(sweep):
    plain, filled = (paper.training_set(studies.thinned(sweep), smote).inputs for smote in (False, True))
    assert np.unique(plain[:, -1], return_counts=True)[1].tolist() == [6 * 6, 6 * 10]
    assert np.unique(filled[:, -1], return_counts=True)[1].tolist() == [6 * 10, 6 * 10]
    assert filled[:, :10].sum(axis=1) == pytest.approx(1)


def test_the_rule_keeps_only_the_top_of_a_sparse_lowest_memory_clock():
    table = catalog.named("t4")
    marked = front(library.find(table, "paper").predict(KERNEL, table))
    assert [pair for pair, on in zip(table.pairs, marked, strict=True) if on and pair.mem_mhz == 405] == [(645, 405)]


def test_the_rule_leaves_a_well_covered_memory_clock_alone():
    table = catalog.named("gtx-titan-x")
    curve = library.find(table, "paper").predict(KERNEL, table)
    assert curve.basis == "trained"
    assert np.array_equal(front(curve), pareto_set(curve.speedup, curve.energy))


def test_forty_pairs_are_sampled_from_every_memory_clock():
    table = catalog.named("rtx-3090")
    sampled = paper.sample_pairs(table)
    assert len(sampled) == 40 and table.stock in sampled
    assert {pair.mem_mhz for pair in sampled} == set(table.cores)
