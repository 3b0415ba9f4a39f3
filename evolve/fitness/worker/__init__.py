"""The untrusted side: the processes in which candidates run."""
