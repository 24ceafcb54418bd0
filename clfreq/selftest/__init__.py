"""``clfreq selftest``: evidence, from this machine's GPU, that clocks are set and restored and that energy is saved.

``steps`` lists the steps and runs them, and ``result`` is what they give. The steps are in ``reading_steps``,
``clock_steps`` and ``job_steps``, and share a ``session``. ``target`` picks the GPU, and ``readings`` watches it.

No driver of OpenCL or CUDA starts in the command's own process. A ``load`` is a ``worker`` process, alone or under the
wrapper, which repeats one of the ``kernels`` through ``opencl`` or ``cuda``.
"""
