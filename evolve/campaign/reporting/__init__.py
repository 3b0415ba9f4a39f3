"""What a running campaign tells the outside: log lines, the live view, best.py and the user's hooks."""
