"""One process for each job: it hears of builds and launches, decides on clocks, and asks the keeper for them.

``auto`` and ``each_launch`` are the two state machines. They and what they import have no I/O and no clock of their
own, so the same code runs live under ``server`` and in virtual time under ``benchmarks/replay``.
"""
