"""Trace a step, validate its FP8 GEMMs, partition it, and compile its regions."""
