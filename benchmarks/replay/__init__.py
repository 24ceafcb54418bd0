"""Drives the governor's state machine in virtual time over measured sweeps. docs/governor.md has the method."""
