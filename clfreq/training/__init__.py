"""Fitting models to measured sweeps. The only user of scikit-learn and imbalanced-learn."""
