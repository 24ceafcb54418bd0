"""Something that gets clocks of its own: one long kernel, or one phase of short or overlapping ones."""

from __future__ import annotations

from collections.abc import Mapping

from clfreq.governor.measure.launches import Kind, Launch
from clfreq.governor.measure.record import TRIAL_S, GpuState, Record

Mix = dict[Kind, float]  # seconds
NAMED = 3  # kernels in a label


def mix_of(seconds: Mapping[Launch, float]) -> Mix:
    mix: Mix = {}
    for launch, spent_s in seconds.items():
        mix[launch.kind] = mix.get(launch.kind, 0) + spent_s
    return mix


class Workload:
    def __init__(self, gpu: GpuState, example: Mapping[Launch, float], is_phase: bool) -> None:
        self.number = next(gpu.numbers)
        self.is_phase = is_phase
        self.mix = mix_of(example)
        self.record = Record(gpu, example)
        self.busy_s = self.away_s = 0.0  # over the whole job: in all, and at other clocks than stock
        self.trial_s = TRIAL_S  # in which its whole mix comes round
        self._gpu = gpu

    @property
    def main_kind(self) -> Kind:
        return max(self.mix, key=self.mix.__getitem__)

    @property
    def is_analysed(self) -> bool:
        """A launch that was seen before its analysis may since have joined another kind than the mix has."""
        launches = (share.launch for share in self.record.shares())
        return any(kind.evidence.shares for kind in self.mix) or any(launch.evidence.shares for launch in launches)

    @property
    def label(self) -> str:
        names = list(dict.fromkeys(kind.name for kind in sorted(self.mix, key=self.mix.__getitem__, reverse=True)))
        return " + ".join(names[:NAMED]) + (f" + {len(names) - NAMED} more" if len(names) > NAMED else "")

    def restart(self) -> None:
        """What was measured no longer holds. It stays in the accounts for the time that it did."""
        old = self.record
        old.compare()
        self.record = Record(self._gpu, {share.launch: share.seconds for share in old.shares()}, old.stock)
