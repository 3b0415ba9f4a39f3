"""Finds and loads problems, and records the real calls that a problem can be written from."""
