"""`GroupedLinear`: one linear layer for each expert, on consecutive groups of rows."""
