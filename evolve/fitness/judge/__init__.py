"""The trusted side: the process that owns the reference, the right answers and the verdict."""
