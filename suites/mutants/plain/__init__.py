"""Correct implementations in plain PyTorch, with places to plant a fault."""
