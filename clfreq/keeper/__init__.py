"""The only process that changes clocks, and how a job reaches it.

A job's ``client`` connects to the ``server``, which the first job starts unless it runs as the ``service``. The server
reads each ``connection``, and hands a request about a GPU to that GPU's ``gpu_thread``. There ``leases`` decides which
clocks are due, within the ``site``'s rules, and ``control`` has the vendor's back end set them. What undoes a change
is in the ``journal`` before the change is made. The messages are in ``clfreq.wire.keeper``.

Each GPU has a ``tally`` of what has happened to it. Where the site wants ``metrics``, a ``sensor`` adds readings to
that, and ``metrics_file`` writes it out; nothing waits for either.

``install`` copies all this for root to run, so it may import only the standard library and the modules listed there.
"""
