"""Extremely randomised trees (Geurts, Ernst and Wehenkel), kept as the boxes that their leaves cover."""

import numpy as np

from clfreq.model.curve import Floats

TREES = 150
LEAST_LEAF = 2


def grow(inputs: Floats, targets: Floats, weights: Floats) -> Floats:
    """The lower and upper bounds of every leaf. Inputs are fractions, and each tree's boxes tile all of those.

    A node tries one random cut of each input, on the scale of its square root, and takes the one that explains the
    most of the targets' variance.
    """
    rng = np.random.RandomState(3)
    width = inputs.shape[1]
    weighted = np.column_stack((np.ones(len(weights)), weights, weights[:, None] * targets))
    everything = np.array([[-1.0] * width, [2.0] * width])
    open_nodes, leaves = [(inputs, weighted, everything)] * TREES, []
    while open_nodes:
        here, sums, box = open_nodes.pop()
        if len(here) >= 2 * LEAST_LEAF:
            low, high = np.sqrt(here.min(axis=0)), np.sqrt(here.max(axis=0))
            cuts = np.square(low + (high - low) * rng.rand(width))
            below = here < cuts
            left = below.T @ sums
            sides = np.stack((left, sums.sum(axis=0) - left))
            explained = (np.square(sides[..., 2:]).sum(axis=2) / np.maximum(sides[..., 1], 1e-12)).sum(axis=0)
            explained[sides[..., 0].min(axis=0) < LEAST_LEAF] = -1
            if explained[best := explained.argmax()] >= 0:
                for bound, inside in enumerate((~below[:, best], below[:, best])):
                    part = box.copy()
                    part[bound, best] = cuts[best]
                    open_nodes.append((here[inside], sums[inside], part))
                continue
        leaves.append(box)
    return np.array(leaves)
