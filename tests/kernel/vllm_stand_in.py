"""The four functions of vLLM that the MoE recipe calls, over this repository's own MoE layer."""

import contextlib

from experiments import moe

DEFAULT = {name: values[0] for name, values in moe.SPACE.items()} | {"BLOCK_SIZE_M": 32}
_overrides = []


@contextlib.contextmanager
def override_config(config):
    _overrides.append(config)
    try:
        yield
    finally:
        _overrides.pop()


def fused_experts(x, w1, w2, weights, ids):
    return moe.moe(x, w1, w2, weights, ids, **_overrides[-1])


def try_get_optimal_moe_config(w1_shape, w2_shape, top_k, dtype, M):
    """vLLM's default config also has an entry that is not tuned."""
    return DEFAULT | {"SPLIT_K": 1}


def get_config_file_name(E, N, dtype):
    return f"E={E},N={N},device_name=test.json"
