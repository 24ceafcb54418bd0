"""Controllers: events and the time go in, and a wish for clocks comes out. ``decision`` declares that one door.

``auto`` is the default. It asks ``turns`` whom the clocks are for and the ``planner`` which ones, within the
``budget`` of time. ``each_launch``, ``fixed`` and ``observe`` are the others. All of them read the meter and none
writes to it. Nothing here does I/O or reads a clock.
"""

from __future__ import annotations

from dataclasses import dataclass

from clfreq.governor.control.auto import Auto
from clfreq.governor.control.decision import Controller
from clfreq.governor.control.each_launch import EachLaunch
from clfreq.governor.control.fixed import Fixed
from clfreq.governor.control.lookahead import Lookahead
from clfreq.governor.control.observe import Observe
from clfreq.governor.measure.events import Configured
from clfreq.governor.measure.meter import Meter


@dataclass(frozen=True)
class Options:
    """What holds for a GPU throughout a job."""

    lookahead: Lookahead = Lookahead.NEXT
    resting_mhz: int | None = None  # a clock that the GPU showed before any kernel, and may or may not boost from


def controller_for(configured: Configured, meter: Meter, options: Options) -> Controller:
    settings = configured.settings
    if settings.mode != "control":
        return Observe(meter, settings)
    if settings.switch == "launch":
        return EachLaunch(meter, settings, options.resting_mhz)
    if settings.clocks:
        return Fixed(meter, settings)
    return Auto(meter, settings, configured.is_coupled, options.lookahead)
