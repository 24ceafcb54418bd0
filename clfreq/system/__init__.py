"""The machine around clfreq: files, folders, processes, the terminal, and a job's ranks."""
