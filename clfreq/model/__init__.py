"""From a kernel's features to its speedup and energy at every clock pair, and from those to a choice."""
