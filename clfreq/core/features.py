"""The ten shares by which analysis describes a kernel to the models."""

from collections.abc import Mapping

FEATURES = (
    "int_add",
    "int_mul",
    "int_div",
    "int_bw",
    "float_add",
    "float_mul",
    "float_div",
    "sf",
    "gl_access",
    "loc_access",
)


def shares(counts: Mapping[str, float]) -> dict[str, float]:
    """Counts scaled to sum to one. A kernel that does nothing counts as one integer addition."""
    total = sum(counts.get(name, 0) for name in FEATURES)
    if not total:
        return shares({"int_add": 1})
    return {name: counts.get(name, 0) / total for name in FEATURES}
