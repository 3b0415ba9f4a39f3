"""The records, errors and arithmetic that every other package shares."""
