"""The judge's side of its workers: starts them, sends them cases, and trusts nothing that comes back."""
