"""The part of cumm that spconv's clients use."""
