"""One process for each job: it hears of builds and launches, decides on clocks, and asks the keeper for them.

The ``server`` reads each ``connection`` and hands the messages to the ``job``, which keeps each ``process``, its
``programs`` and its ``kernels``, and turns launches into events for a ``governed_gpu``. There the ``device_loop`` gives
them to the meter (``measure``) and to a controller (``control``), and brings the ``lease`` in line with the wish.

Time, GPUs and the keeper are reached through one ``machine``, so the replay runs this same code in virtual time, and
``trace`` runs the device loop again on what a job recorded.
"""
