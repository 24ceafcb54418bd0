"""Passes the news of a process's launches on to the device loops, and holds a launch at its gate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.kernels import Slot
from clfreq.governor.measure import events
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.process import Process
from clfreq.wire import shim
from clfreq.wire.shim import Answer

Defer = Callable[[Process, Callable[[], bool], Callable[[], object]], None]  # does the last, once the second holds


class Relay:
    def __init__(self, now_s: Callable[[], float], defer: Defer) -> None:
        self._now_s, self._defer = now_s, defer

    @staticmethod
    def _use(process: Process, slot: Slot, queue: int, ended_s: float | None = None) -> GovernedGpu | None:
        """The GPU whose loop is to hear of this launch."""
        if not slot.gpu or not process.is_governed or process.is_suspended:
            return None
        slot.declare()
        is_observing = process.settings.mode != "control"  # which also holds for launches that were queued before
        slot.gpu.use(process.number, process.settings if is_observing else slot.settings, queue, ended_s)
        return slot.gpu

    def start(self, process: Process, message: shim.Start) -> None:
        slot = process.slots[message.slot]
        if message.ticket:
            gate = partial(self._gate, process, slot, message)
            self._defer(process, lambda: not slot.program.is_pending, gate)
        elif gpu := self._use(process, slot, message.queue):
            self._began(process, gpu, message, message.at_ns / 1e9)

    @staticmethod
    def _began(process: Process, gpu: GovernedGpu, message: shim.Start, at_s: float) -> None:
        process.running[message.queue, message.ticket] = message
        if not process.is_suspended:
            gpu.loop.post(events.Began(process.number, message.slot, message.queue, at_s))

    def _gate(self, process: Process, slot: Slot, message: shim.Start) -> None:
        if not (gpu := self._use(process, slot, message.queue)):
            return process.link.send(Answer.GO, message.ticket)
        loop = gpu.loop
        loop.post(events.Gated(process.number, message.slot, message.ticket))

        def has_clocks() -> bool:
            if gpu.failure and not process.settings.strict:  # none will come, and ending the lease may take long
                return True
            return gpu.is_at_rest and (not loop.meter.timeline.is_settling or loop.meter.timeline.asked == STOCK)

        def go() -> None:
            process.link.send(Answer.GO, message.ticket)
            if process.is_governed:
                self._began(process, gpu, message, self._now_s())

        return self._defer(process, has_clocks, go)

    def end(self, process: Process, message: shim.End) -> None:
        slot = process.slots[message.slot]
        queued_s, start_s, end_s = message.queued_ns / 1e9, message.start_ns / 1e9, message.end_ns / 1e9
        process.running.pop((message.queue, message.ticket), None)
        is_timed = message.ok and start_s >= process.continued_s  # the shim's stamps do not hold across a stop
        if is_timed:
            slot.watched.add(end_s - start_s)
        if not (gpu := self._use(process, slot, message.queue, end_s)):
            return
        for number, _ in message.bag:
            if not process.slots[number].is_declared:
                process.slots[number].declare()
        rest = message.bag, message.more, message.ticket, message.held_ns / 1e9, is_timed
        gpu.loop.post(events.Finished(process.number, message.slot, message.queue, queued_s, start_s, end_s, *rest))
        if message.ticket:  # the clocks go back before the next launch's are set
            gpu.loop.turn(self._now_s())

    def resume(self, process: Process) -> None:
        """What was running when the process was stopped begins again."""
        for start in list(process.running.values()):
            if gpu := self._use(process, process.slots[start.slot], start.queue):
                if start.ticket:
                    gpu.loop.post(events.Gated(process.number, start.slot, start.ticket))
                self._began(process, gpu, start, process.continued_s)
