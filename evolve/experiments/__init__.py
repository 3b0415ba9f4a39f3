"""Measurements beside the search: comparing prompts, previewing one, and ablating a winner."""
