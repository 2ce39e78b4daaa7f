"""Faults that are drawn by rule from correct code, and what the checks make of them."""
