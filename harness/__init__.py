"""The judge. docs/architecture.md has its data flow."""

__version__ = "0.1.0"
