"""From events to what is known: who ran when, at which clocks, how fast and at what power.

``Meter`` takes the ``events``. ``queues`` turns finished launches into spans of the GPU's time, and ``phases`` says
which ``workload`` each span belongs to. The ``ledger`` books it. A workload's ``record`` keeps its speeds, and
``power`` its watts, in filters from ``rates``. ``comparison`` sets those at each setting against those at stock, and
``estimate`` hands the result to the model. ``savings`` adds it up for the report. In a job of several GPUs, ``peers``
finds the ``rounds`` of the work in the ``meetings``, and so its ``slack``. Nothing here does I/O or reads a clock.
"""
