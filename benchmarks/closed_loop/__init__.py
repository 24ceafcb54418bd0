"""The virtual GPU's worlds and programs, run live: on PoCL and the simulated NVML, through ``clfreq run``.

A program becomes a ``plan``, which ``host.py`` or ``host.c`` carries out. The kernels of ``kernels.cl`` last as long as
the world says for the simulated clock, and keep accounts on the ``board``, which also gives NVML its power. ``loop``
runs all that, and ``accounts`` turns it into the virtual GPU's outcomes, so that the same truth judges both.

``cuda`` needs none of that: the simulated CUDA driver follows the curves, and keeps the accounts. ``on_cards``
wires the board to a simulated AMD or Intel card in place of NVML.
"""
