"""The `tune` mutator, which searches a kernel's knobs."""
