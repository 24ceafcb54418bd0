"""Sets what the governor's meter believes of a program against the program's own timing. Meant for a real GPU."""
