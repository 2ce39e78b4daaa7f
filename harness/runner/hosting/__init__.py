"""Cells that a test or a script asks for, judged by a worker in another process."""
