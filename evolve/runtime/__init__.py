"""Runs a kernel in a user's program. This code is copied into exports, with what it needs of evolve."""
