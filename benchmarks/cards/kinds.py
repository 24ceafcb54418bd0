"""The cards, by name."""

from __future__ import annotations

from cards import amd, intel
from cards.card import Card

KINDS: dict[str, type[Card]] = {
    "rdna3": amd.Rdna3,
    "apu": amd.Apu,
    "instinct": amd.Instinct,
    "rdna4": amd.Rdna4,
    "polaris": amd.Polaris,
    "i915": intel.Alchemist,
    "xe": intel.Battlemage,
    "integrated": intel.Integrated,
}
