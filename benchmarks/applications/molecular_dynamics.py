"""Molecular dynamics: forces in a shaken cubic lattice, from 80 neighbours each. The size is the atoms."""

from typing import Any

import numpy as np

SIZES = (1 << 19, 1 << 20, 1 << 21)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    side = max(8, round(size ** (1 / 3) / 8) * 8)
    atoms = side**3
    positions = np.zeros((atoms, 4), np.float32)
    positions[:, :3] = np.indices((side,) * 3).reshape(3, -1).T * 1.2 + np.random.default_rng(0).random((atoms, 3)) / 5
    shifts = [shift for shift in np.indices((5, 5, 5)).reshape(3, -1).T - 2 if 0 < shift @ shift <= 6]
    lattice = np.arange(atoms, dtype=np.int32).reshape(side, side, side)
    neighbours = np.stack([np.roll(lattice, shift, (0, 1, 2)).ravel() for shift in shifts])
    scalars = [np.int32(atoms), np.int32(len(shifts)), np.float32(10)]
    return (atoms,), [np.zeros_like(positions), positions, neighbours, *scalars]


def reference(positions: Any, neighbours: Any, atoms: int, listed: int, cutoff_squared: float) -> Any:
    apart = positions.astype(float) - positions[neighbours]
    distance = np.linalg.norm(apart, axis=2, keepdims=True)
    return (apart * (48 / distance**14 - 24 / distance**8) * (distance**2 < cutoff_squared)).sum(axis=0)
