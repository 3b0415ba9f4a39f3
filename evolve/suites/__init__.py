"""Runs and scores KernelBench: `tasks` finds its problems, `runner` judges, and `scores` adds up."""
