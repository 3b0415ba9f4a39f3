"""Code that exports carry with them. It is copied into their files, with whatever it needs of evolve."""
