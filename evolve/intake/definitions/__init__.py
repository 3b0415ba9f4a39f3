"""Turns a definition and its workloads, as FlashInfer-Bench and SOL-ExecBench have them, into a problem."""
