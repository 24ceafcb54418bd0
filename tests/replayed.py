"""Runs of the whole governor on the made-up virtual GPU, beside the truth."""

from functools import cached_property

from replay import governed
from virtual import Truth, play, shapes
from virtual.baselines import baselines
from virtual.synthetic import WORLD

from clfreq.core.policy import Policy

GREENEST, BALANCED = Policy("greenest"), Policy("balanced")


def loop(seconds, *launches, world=WORLD):
    """Each launch is an application and its seconds at stock."""
    return shapes.looped(world, [shapes.call(app, stock_s) for app, stock_s in launches], seconds)


class Played:
    def __init__(self, program, policy=GREENEST, switch_s=0.005, seed=0, **options):
        self.program, self.policy, self.switch_s = program, policy, switch_s
        self.run = governed.run(program, policy, switch_s, seed, **options)
        self.truth = Truth(self.run.outcome, play(program, switch_s, seed, None))
        self.saving, self.slowdown, self.switches = self.truth.saving, self.truth.slowdown, self.run.outcome.switches
        self.report = self.run.reports[0]
        self.gpu = self.report["gpus"][0]
        self.kernels = {kernel["name"]: kernel for kernel in self.report["kernels"]}
        self.history = self.run.outcome.gpus[0].history

    def again(self, program=None):
        return Played(program or self.program, self.policy, self.switch_s, seed=1, profiles=self.run.profiles)

    @cached_property
    def baselines(self):
        return baselines(self.program, self.switch_s)

    @property
    def share(self):
        """Of the oracle's saving."""
        return self.saving / self.baselines.oracle(self.policy)

    @property
    def over_fixed(self):
        """The saving beyond that of the best fixed clock."""
        return self.saving - self.baselines.fixed(self.policy).saving

    @property
    def excess(self):
        return self.truth.excess(self.policy.cap)
