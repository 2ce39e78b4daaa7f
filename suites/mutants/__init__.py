"""Planted faults and correct implementations, which measure what the matrix detects."""
