"""What training learns from one GPU's sweep."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clfreq.core.features import FEATURES
from clfreq.model.curve import Floats
from clfreq.model.evidence import UTILISATIONS, Evidence, Work
from clfreq.model.physics import ACTIVITY, SHAPE, SUPPLY

TRAITS = (*FEATURES, "fp64_share", *UTILISATIONS)
UNKNOWN = -1.0


def traits(evidence: Evidence) -> list[float]:
    work = evidence.work or Work()
    fp64_share, floating = evidence.fp64_share, work.fp32_ops + work.fp64_ops
    if fp64_share is None and floating > 0:
        fp64_share = work.fp64_ops / floating
    known = {**(evidence.shares or {}), **(evidence.utilisation or {}), "fp64_share": fp64_share}
    return [UNKNOWN if (value := known.get(name)) is None else value for name in TRAITS]


@dataclass(frozen=True, eq=False)
class Chip:
    """A GPU's supply, the kernels that ran on it, and how their curves depart from the physical form.

    A kernel has a row for each of several shapes that explain its times. Where an array has a first axis of two, it
    is for the logarithms of time and of power. A chip that lends only its supply has no kernels.
    """

    name: str
    architecture: str
    top: Floats  # the clocks that the form's are fractions of
    watts: float
    memory_gain: float  # bandwidth grows as this power of the memory clock
    supply: Floats
    pairs: Floats  # the clocks swept
    bias: Floats  # the mean departure at each pair
    modes: Floats  # the main ways in which kernels depart from that, each scaled to its standard deviation
    noise: Floats  # the standard deviation of what is left
    families: NDArray[np.str_]
    is_app: Floats
    weights: Floats
    shapes: Floats
    activities: Floats
    loadings: Floats  # on the modes
    traits: Floats
    boxes: Floats  # lower and upper bounds on the ten shares, within which kernels had like curves

    @property
    def is_of_programs(self) -> bool:
        """Whether its workloads are whole programs, which have no features."""
        return bool((self.traits == UNKNOWN).all())

    def arrays(self) -> dict[str, Any]:
        values = {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}
        return {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in values.items()}

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> Chip:
        """Raises KeyError, TypeError or ValueError where the arrays are not a chip's."""
        kernels, pairs, modes = arrays["weights"].size, arrays["pairs"].size // 2, arrays["modes"].size
        modes //= max(2 * pairs, 1)
        if arrays["shapes"].shape == (kernels, len(SHAPE) - 1):  # earlier releases had no ``core_only``
            arrays = {**arrays, "shapes": np.pad(arrays["shapes"], ((0, 0), (0, 1)))}
        sizes = {
            "top": (2,),
            "supply": (len(SUPPLY),),
            "pairs": (pairs, 2),
            "bias": (2, pairs),
            "modes": (2, modes, pairs),
            "noise": (2,),
            "is_app": (kernels,),
            "weights": (kernels,),
            "shapes": (kernels, len(SHAPE)),
            "activities": (kernels, len(ACTIVITY)),
            "loadings": (2, kernels, modes),
            "traits": (kernels, len(TRAITS)),
            "boxes": (arrays["boxes"].size // (2 * len(FEATURES)), 2, len(FEATURES)),
        }
        numbers = {name: arrays[name].astype(float).reshape(size) for name, size in sizes.items()}
        watts, gain, shapes = float(arrays["watts"]), float(arrays["memory_gain"]), numbers["shapes"]
        positive = [watts, gain, 2 - gain, *numbers["top"], *numbers["pairs"].flat, *numbers["weights"], *shapes[:, 1]]
        unsigned = [*numbers["supply"], *numbers["activities"].flat, *shapes[:, 2:].flat, *(1 - shapes[:, 2:].sum(1))]
        if not pairs or min(positive) <= 0 or min(unsigned) < 0:
            raise ValueError("its parameters are out of range")
        families = arrays["families"].astype(str).reshape(kernels)
        return cls(
            str(arrays["name"]),
            str(arrays["architecture"]),
            watts=watts,
            memory_gain=gain,
            families=families,
            **numbers,
        )
