"""Simulated AMD and Intel cards: a folder that stands in for ``/sys/class/drm``, and answers as the drivers do.

``card`` has what all cards share, and ``amd`` and ``intel`` one card for each way of control. Which writes they take,
round and refuse follows the source of Linux 6.12, and of 7.2 for RDNA 4; each class names the functions. What the
firmware then does is in no source, so the clock that is reached and the sensors' lag are assumptions, marked as such.
Nothing here imports clfreq. ``server`` is the FUSE file system, and ``mount`` runs it and gives access to its cards.
"""

from cards.kinds import KINDS
from cards.mount import CannotMount, Machine, MountedCard, mounted

__all__ = ["KINDS", "CannotMount", "Machine", "MountedCard", "mounted"]
