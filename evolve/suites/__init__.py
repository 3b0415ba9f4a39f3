"""Runs and scores KernelBench: `tasks` finds its problems, `runner` solves them, `scores` adds up."""
