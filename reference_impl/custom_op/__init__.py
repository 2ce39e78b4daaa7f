"""Turns a forward and a backward function, each over one dataclass, into a differentiable op."""
