"""Every message between clfreq's processes, declared once.

``hello`` is the first byte on a connection to the governor, ``shim`` what the shim and the governor then say to each
other, and ``keeper`` what a job and the keeper say. The shim's constants are generated from the first two.
"""
