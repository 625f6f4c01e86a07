"""torch's settings that hold for a whole process, such as the precision of matmuls and the backends of attention."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

# Each of these has a getter and a setter of the same name. Which of them exist depends on the release of torch.
_PAIRED = re.compile(
    r"_get_((cublas|cudnn|miopen|mkldnn|nnpack|cpu_allow|math_sdp_allow|sdp_priority|deterministic_fill|sm_carveout)"
    r"\w*|\w+_preferred_backend)(?<!tf32)"
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
# Each inherits from those before it.
_FP32_PRECISIONS = (
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
)


class _Setting(NamedTuple):
    read: Callable[[], Any]
    # It takes the items of a tuple as its arguments.
    write: Callable[..., object]


def read_settings() -> dict[str, Any]:
    return {name: _read(setting) for name, setting in _settings().items()}


def apply_settings(values: Mapping[str, Any]) -> None:
    for name, setting in _settings().items():
        value = values[name]
        if not isinstance(value, RuntimeError) and _read(setting) != value:
            setting.write(*value) if isinstance(value, tuple) else setting.write(value)


def _read(setting: _Setting) -> Any:
    """torch refuses to tell an old-style TF32 setting that the new ones contradict. The value is then an error."""
    try:
        return setting.read()
    except RuntimeError:
        return RuntimeError()


@functools.cache
def _settings() -> dict[str, _Setting]:
    """By name, in the order in which they must be written."""
    core = torch._C
    found = {
        "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
        "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
        "anomaly detection": _Setting(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()), torch.set_anomaly_enabled
        ),
        # The public setter would import Inductor, which takes seconds.
        "deterministic": _Setting(
            lambda: (core._get_deterministic_algorithms(), core._get_deterministic_algorithms_warn_only()),
            lambda is_on, only_warns: core._set_deterministic_algorithms(is_on, warn_only=only_warns),
        ),
        "matmul precision": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn tf32": _Setting(core._get_cudnn_allow_tf32, core._set_cudnn_allow_tf32),
    }
    for place in _FP32_PRECISIONS:
        read, write = core._get_fp32_precision_getter, core._set_fp32_precision_setter
        found[" ".join(place)] = _Setting(functools.partial(read, *place), functools.partial(write, *place))
    for backend in _ATTENTION_BACKENDS:
        read, write = getattr(core, f"_get_{backend}_sdp_enabled"), getattr(core, f"_set_sdp_use_{backend}")
        found[f"{backend} attention"] = _Setting(read, write)
    for name in (match[1] for match in map(_PAIRED.fullmatch, dir(core)) if match):
        if hasattr(core, f"_set_{name}"):
            found[name] = _Setting(getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}"))
    return found
