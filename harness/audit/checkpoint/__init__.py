"""Quantised safetensors checkpoints, read one tensor at a time with no model code."""
