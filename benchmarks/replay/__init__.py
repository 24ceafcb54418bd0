"""Judges the governor on the virtual GPU, over measured sweeps. docs/replay.md has the method.

``governed`` puts the real governor on the virtual GPU. ``suite`` says which runs there are and makes them, ``figures``
sums up their ``results``, and ``show`` prints and plots the figures. ``page`` has the tables of docs/replay.md.
"""
