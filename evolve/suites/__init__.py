"""Scores on KernelBench."""
