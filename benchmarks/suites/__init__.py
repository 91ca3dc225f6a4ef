"""The cases of each suite, and how they are measured."""
