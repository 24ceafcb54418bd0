"""Real CUDA programs on a real GPU, bare and under clfreq, which only observes.

``frameworks.py`` and ``native.cu`` are the programs. ``running.py`` starts one and gives it orders, ``cupti.c`` lists
its kernels without clfreq's help, and ``parts.py`` holds the measurements.
"""
