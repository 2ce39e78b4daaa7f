"""The oracle for a module in which one quantised stage feeds the next."""
