"""Turns a call of a module or a function into a program: straight-line PyTorch, with its constants.

That text is what a call does. It merges repeated layers, becomes a problem's `forward`, and tells whether a
kernel still fits a model.
"""
