"""Runs a device loop again on the turns of a trace."""

from __future__ import annotations

from pathlib import Path

from clfreq.core.clocks import Clocks
from clfreq.governor import trace
from clfreq.governor.control.decision import Wish
from clfreq.governor.device_loop import DeviceLoop
from clfreq.governor.measure.events import Sampled
from clfreq.governor.measure.workload import Workload
from clfreq.model import library


class Rerun:
    """The loop's requests go nowhere, since the trace has the answers that the job got. Raises InputError."""

    def __init__(self, line: trace.Loop) -> None:
        model = library.load(Path(line.model)) if line.model else library.embedded(line.setup.table)
        self.loop = DeviceLoop(line.setup, model, self)
        self._reached: Clocks | None = None

    def play(self, turn: trace.Turn) -> None:
        for event in turn.events:
            if isinstance(event, Sampled):
                self._reached = event.reached
            else:
                self.loop.post(event)
        self.loop.turn(turn.at_s)

    def sample(self, now_s: float, workload: Workload | None) -> Clocks | None:
        return self._reached

    def count(self) -> None:
        return None

    def ask(self, wish: Wish) -> None:
        return None
