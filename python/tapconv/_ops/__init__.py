"""The operations, each defined once and in one file. `operation.py` says what follows from a definition."""
