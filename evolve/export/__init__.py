"""Writes a kernel, or the record of its campaign, as files that need no evolve.

`formats.export` is the entry point. `evolve.runtime` is the code that runs inside an export.
"""
