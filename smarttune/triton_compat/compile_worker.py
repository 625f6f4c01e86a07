"""What a compile worker runs. It never imports torch and sees no GPU."""

import functools
import gc
import hashlib
import math
import pickle
import re
import time
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton import JITFunction, knobs
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from smarttune.core.backend import Binary, Compiled, Dropped, Failure, IrForecast, Role, Task
from smarttune.core.errors import describe, picklable_copy
from smarttune.core.host import Environment, NeedsFork
from smarttune.core.trial import Status
from smarttune.triton_compat import compiler, installation, shipping
from smarttune.triton_compat.access import find_access
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.ir_features import ir_features
from smarttune.triton_compat.ir_model import load_ir_model
from smarttune.triton_compat.loading import build_launcher, warm_up_compiler
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.targets import Target

# The first pattern found in a kernel's IR gives the float type whose tolerance applies. Products of fp8 inputs are
# exact, and fp8 outputs have their own tolerance. Every dot is marked tf32, but only one of float32 is rounded to it.
_PRECISIONS = (
    (r"(?<![a-zA-Z])(bf16|f8E\w+)\b|\dxbf16|\dxf8E|bf16x3", "bfloat16"),
    (r"(\b|\dx)f16\b|inputPrecision = tf32\b.* : tensor<[\dx]+f32> \*", "float16"),
    (r"(\b|\dx)f32\b", "float32"),
)


class _Caller(NamedTuple):
    """The process that a binary is for."""

    # Only that process and its forks have this value.
    token: str
    # Its own, whatever a worker's would be.
    backend_hash: str
    # What its Triton consists of. Under TRITON_INTERPRET that is no compiler, and any worker will do.
    installation: dict[str, str]


_callers: dict[tuple[int, Target], _Caller] = {}


def describe_caller(environment: Environment, target: Target) -> _Caller:
    """This takes milliseconds, and at first runs ptxas. A search has one environment, so its jobs share the result."""
    place = id(environment), target
    if place not in _callers:
        with PATCH_LOCK:
            members = {} if knobs.runtime.interpret else installation.digests()
        _callers[place] = _Caller(shipping.THIS_IMPORT, compiler.backend_hash(target), members)
        weakref.finalize(environment, _callers.pop, place, None)
    return _callers[place]


@dataclass(frozen=True)
class CompileJob:
    """One config to compile. The kernel and its specialisation are pickled."""

    kernel: bytes
    specialisation: bytes
    target: Target
    environment: Environment
    caller: _Caller = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "caller", describe_caller(self.environment, self.target))


class _TooSlow(Exception):
    """Ends a compilation before LLVM."""


def warm_up() -> None:
    warm_up_compiler()
    installation.survey().is_final = True
    gc.freeze()


_ENVIRONMENT = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
COMPILER = Role("compile", Task(warm_up), _ENVIRONMENT, forks=True)


@functools.lru_cache(maxsize=1)
def unpack(shipped: bytes) -> Any:
    """Only the latest is kept, since unpickling a class again changes the members of its earlier copy."""
    return pickle.loads(shipped)


def compile_job(job: CompileJob, limit: float = math.inf) -> Compiled | Dropped | Failure | NeedsFork:
    """`limit` is that of a `DroppableTask`. A worker compiles only what it is sure to compile as the caller would."""
    job.environment.apply()
    if job.caller.token == shipping.THIS_IMPORT:
        kernel, spec = map(shipping.load_originals, (job.kernel, job.specialisation))
    elif isinstance(job.kernel, shipping.Partial) or isinstance(job.specialisation, shipping.Partial):
        return NeedsFork("a kernel uses something that cannot be sent to them whole", warm_up_compiler)
    elif changed := installation.modules_unlike(job.caller.installation):
        return NeedsFork(f"this program has changed {', '.join(changed)}", warm_up_compiler)
    else:
        kernel = unpack(job.kernel)
        spec = pickle.loads(job.specialisation)
    compiler.follow_callers_knobs(spec)
    # Triton keys its cache by how constants print. One that prints its address is ambiguous, as addresses get reused.
    salt = hashlib.sha256(job.specialisation).hexdigest() if " at 0x" in repr(spec.constexprs) else ""
    return compile_here(kernel, spec, job.target, salt, limit, job.caller.backend_hash)


def launcher_job(signature: dict[str, Any], environment: Environment) -> None:
    environment.apply()
    build_launcher(signature)


def compile_here(
    kernel: JITFunction,
    spec: Specialisation,
    target: Target,
    salt: str = "",
    limit: float = math.inf,
    backend_hash: str = "",
) -> Compiled | Dropped | Failure:
    began = time.perf_counter()
    forecast = None

    def before_llvm(ttgir: str) -> None:
        nonlocal forecast
        forecast = IrForecast(time.perf_counter() - began, load_ir_model().seconds(ir_features(ttgir)))
        if forecast.model_seconds > limit:
            raise _TooSlow(forecast)

    try:
        compiled, cached, saved_seconds = compiler.compile_kernel(kernel, spec, target, salt, before_llvm, backend_hash)
        # The compile-time model and the deadlines need what a config costs when no equal program is there.
        seconds = time.perf_counter() - began + saved_seconds
    except _TooSlow as stop:
        return Dropped(stop.args[0])
    except Exception as error:
        if isinstance(error, OutOfResources) and error.name == "shared memory":
            return _too_large(error.required, target)
        return Failure(Status.COMPILE_ERROR, describe(error), exception=picklable_copy(error))
    shared = compiled.metadata.shared
    if shared > target.shared_limit:
        return _too_large(shared, target)
    access = find_access(compiler.read_program(compiled, target))
    binary = Binary(dict(compiled.metadata_group), compiled.hash, spec.plain_signature, access, _precision(compiled))
    return Compiled(binary, seconds, cached, shared, *compiler.registers_and_spills(compiled), forecast)


def _too_large(needed: int, target: Target) -> Failure:
    limit = target.shared_limit
    error = f"needs {needed} bytes of shared memory, and the limit is {limit}; lower the block sizes or num_stages"
    exception = OutOfResources(needed, limit, "shared memory")
    return Failure(Status.OUT_OF_RESOURCES, error, shared_bytes=needed, exception=exception)


def _precision(compiled: CompiledKernel) -> str:
    text = compiled.asm.get("ttir") or compiled.asm.get("source", "")
    # Locations quote the names of files and variables.
    text = re.sub(r'"[^"\n]*"', "", text)
    return next((name for pattern, name in _PRECISIONS if re.search(pattern, text)), "float64")
