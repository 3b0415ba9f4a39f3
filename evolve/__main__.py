"""Runs the command line as `python -m evolve`."""

from evolve.cli import main

main()
