"""The only code that changes clocks: leases, the journal, and the restore."""
