"""Compiling and timing Triton kernels. Workers import these modules, so only the caller's side may import torch."""
