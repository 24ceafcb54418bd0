"""Predicts events ahead of time from counts over time, with conditional restricted Boltzmann machines."""

from clfreq.activity.estimators import CRBM, DCRBM, CountDCRBM

__all__ = ["CRBM", "DCRBM", "CountDCRBM"]
