"""Takes a kernel, or the record of its campaign, out of evolve.

`formats.export` is the way in. `evolve.runtime` is the code that runs inside an export.
"""
