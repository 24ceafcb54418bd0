"""One virtual GPU, on which any governor can be judged against the exact truth.

A ``world`` holds a real GPU's measured curves. A ``program`` launches kernels that follow them, and ``shapes`` draws
programs like real ones. ``steps`` cuts a program at the launches that the shim would watch. The ``player`` runs those
steps on the ``gpu`` in virtual time, while ``shim`` tells a governor what the real shim would. ``truth`` compares the
outcome with the one at stock, ``baselines`` with what was possible, and ``geepafs`` is a peer to compare with.
"""

from virtual.gpu import VirtualGpu
from virtual.outcome import Outcome
from virtual.player import Governor, play
from virtual.program import Program
from virtual.shim import ShimRules, settings_for
from virtual.truth import Truth

__all__ = ["Governor", "Outcome", "Program", "ShimRules", "Truth", "VirtualGpu", "play", "settings_for"]
