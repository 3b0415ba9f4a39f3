"""Speeds up a whole model.

`tracing` turns a call into a program, `extraction` writes the most expensive as problems, `optimize` shares
a budget among their campaigns, `verifying` tries the winners in the model, and `applying` puts them there.
Those four packages import PyTorch, so the command line reaches them through `session`, in another process.
"""
