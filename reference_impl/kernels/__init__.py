"""Each kernel's custom op and PyTorch twin, and beside them, in `*_triton.py`, its Triton source.

Triton is optional, so those modules are imported only once a kernel is to be launched.
"""
