"""`quantcheck bench`: timing ops at real shapes, once they have passed at those shapes."""
