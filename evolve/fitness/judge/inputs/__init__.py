"""Decides which input values a kernel is tried on. `catalog` lists them all."""
