"""The GPU harness: copies of the tensors, the timer, and comparing outputs. It launches binaries from any compiler.

The timing worker imports most of these modules, and must not import torch.
"""
