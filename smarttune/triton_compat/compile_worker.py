"""What a compile worker runs. It never imports torch and sees no GPU."""

import functools
import gc
import hashlib
import pickle
import re
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton import JITFunction, knobs
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from smarttune.core.backend import Binary, Compiled, Failure, Role, Task
from smarttune.core.config import stable_digest
from smarttune.core.errors import describe, picklable_copy
from smarttune.core.host import Environment, NeedsFork
from smarttune.core.trial import Status
from smarttune.triton_compat import compiler, installation, shipping
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.loading import build_launcher, needs_launcher, warm_up_compiler
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.targets import Target
from smarttune.triton_compat.ttir import find_access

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
    # It is the same for two searches that would compile a kernel alike, into the same cache.
    digest: str


_callers: dict[tuple[int, Target], _Caller] = {}


def _cache_digest(target: Target) -> str:
    """What besides the kernel decides where Triton's cache keeps a binary."""
    parts = target, compiler.backend_hash(target), compiler.compiler_name(), compiler.override_folder()
    return stable_digest(repr(parts), compiler.cache_folder())


def describe_caller(environment: Environment, target: Target) -> _Caller:
    """This takes milliseconds, and at first runs ptxas. A search has one environment, so its jobs share the result."""
    place = id(environment), target
    if place not in _callers:
        with PATCH_LOCK:
            members = {} if knobs.runtime.interpret else installation.digests()
        _callers[place] = _Caller(shipping.THIS_IMPORT, compiler.backend_hash(target), members, _cache_digest(target))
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


def compile_job(job: CompileJob) -> Compiled | Failure | NeedsFork:
    """Compile one binary. A worker compiles only what it is sure to compile as the caller would."""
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
    return compile_here(kernel, spec, job.target, _salt(spec, job.specialisation), job.caller.backend_hash)


def binary_task(job: CompileJob, name: str) -> Task:
    """The build of a binary. `name` stands for the kernel's code and its specialisation."""
    return Task(compile_job, (job,), name=f"{job.caller.digest} {name}", fills_cache=True)


class ShippedKernel:
    """A kernel as it is now, from which workers can build its binaries."""

    def __init__(self, kernel: JITFunction, target: Target, environment: Environment) -> None:
        with PATCH_LOCK:
            self.pickled = shipping.ship_kernel(kernel)
            self._cache_key = kernel.cache_key
        self._target = target
        self._environment = environment

    def task(self, spec: Specialisation) -> Task:
        job = CompileJob(self.pickled, shipping.ship(spec), self._target, self._environment)
        return binary_task(job, f"{self._cache_key} {spec.digest}{_salt(spec, job.specialisation)}")


def build_names(kernel: JITFunction, spec: Specialisation, target: Target) -> tuple[str, str]:
    """The names of the tasks that would build a launch's binary and its launcher."""
    caller = _cache_digest(target)
    return f"{caller} {kernel.cache_key} {spec.digest}", _launcher_name(caller, spec.plain_signature)


def _launcher_name(caller: str, signature: dict[str, Any]) -> str:
    return f"{caller} launcher {list(signature.values())}"


def launcher_tasks(signatures: Iterable[dict[str, Any]], target: Target, environment: Environment) -> list[Task]:
    """The builds of the launchers for kernels with these signatures. Only some releases of Triton need any."""
    caller = describe_caller(environment, target).digest
    names = {_launcher_name(caller, each): each for each in signatures if needs_launcher(each, target)}
    return [
        Task(in_environment, (environment, build_launcher, each), name=name, fills_cache=True)
        for name, each in names.items()
    ]


def _salt(spec: Specialisation, pickled: bytes) -> str:
    """Triton keys its cache by how constants print. An address is ambiguous there, since addresses get reused."""
    return hashlib.sha256(pickled).hexdigest() if " at 0x" in repr(spec.constexprs) else ""


def in_environment(environment: Environment, function: Callable[..., Any], *args: Any) -> Any:
    environment.apply()
    return function(*args)


def compile_here(
    kernel: JITFunction, spec: Specialisation, target: Target, salt: str = "", backend_hash: str = ""
) -> Compiled | Failure:
    began = time.perf_counter()
    try:
        compiled, cached = compiler.compile_kernel(kernel, spec, target, salt, backend_hash)
    except Exception as error:
        if isinstance(error, OutOfResources) and error.name == "shared memory":
            return _too_large(error.required, target)
        return Failure(Status.COMPILE_ERROR, describe(error), exception=picklable_copy(error))
    seconds = time.perf_counter() - began
    shared = compiled.metadata.shared
    if shared > target.shared_limit:
        return _too_large(shared, target)
    access = find_access(compiler.read_program(compiled, target))
    binary = Binary(dict(compiled.metadata_group), compiled.hash, spec.plain_signature, access, _precision(compiled))
    return Compiled(binary, seconds, cached, shared, *compiler.registers_and_spills(compiled))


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
