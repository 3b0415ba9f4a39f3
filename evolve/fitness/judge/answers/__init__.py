"""Builds test cases: inputs, with the reference's answers to them."""
