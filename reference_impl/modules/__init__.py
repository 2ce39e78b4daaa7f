"""The modules, with TransformerEngine's names, and the mechanism that they share."""
