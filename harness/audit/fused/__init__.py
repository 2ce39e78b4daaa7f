"""A norm that is fused with its linear layers, which is judged as a whole."""
