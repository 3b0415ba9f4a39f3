"""Layouts, nested arguments, weights and tolerances. The judge, its workers and exports share these."""
