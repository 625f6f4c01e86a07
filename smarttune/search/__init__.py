"""What to try next: spaces, the sampler, its models and stopping. No Triton, torch or processes."""
