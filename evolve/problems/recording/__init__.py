"""`evolve.record`: notes the calls that a program makes, and keeps the real values of a few."""
