"""The op behind `GroupedLinear`: its host path and its fused path."""
