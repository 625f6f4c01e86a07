"""Keeping a function's trials from acting on the outside: on files, on the caller's values, and on other ranks.

The values could leave by countless routes, and each needs some built-in function. So a dry run may only call those that
are known to be harmless. And a call that has begun to write a file does not become a dry run at all.

Ranks search at different times, or not at all if they have a stored winner. A trial's collective would meet some other
collective of its peers, or none. So a trial skips all-reduces and barriers, and goes on with its own rank's values.
What it would have sent is compared between configs, so ranks with different winners still fit together. No values can
stand in for what other operations receive, and they are refused.
"""

import contextlib
import functools
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from smarttune.core.errors import TuningError
from smarttune.core.threads import fork_safe_lock
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.patches import patch

_HARMLESS_MODULES = {
    *("builtins", "math", "itertools", "time", "sys", "torch", "triton", "re"),
    *("collections", "functools", "operator", "abc", "contextvars", "thread", "weakref", "warnings", "optree"),
}
# The exceptions in those modules. Most hand out a tensor's values or its memory.
_HARMFUL = {
    *("print", "from_file", "numpy", "tolist", "item", "untyped_storage", "data_ptr", "const_data_ptr"),
    *("_to_dlpack", "_to_dlpack_versioned"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MAKING = ("os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect")
# The names of packages' operators that have a connection of their own, as vLLM's all-reduce does.
_OWN_COLLECTIVE = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all", re.IGNORECASE)
# These end in operators of `c10d`, or are local.
_TORCHS_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")
_SKIPPED = ("c10d::allreduce_", "c10d::allreduce_coalesced_", "c10d::barrier", "c10d::monitored_barrier_")
_lock = fork_safe_lock()


class _Thread(threading.local):
    """What watches the call that this thread is making."""

    watch: "OutsideEffects | None" = None
    collectives: "Collectives | None" = None


_thread = _Thread()


class OutsideEffects:
    """A watch on what one call of a user's function does outside torch."""

    def __init__(self, stop: Callable[[], None]) -> None:
        """`stop` raises, to end a dry run."""
        self._stop = stop
        self.has_begun_file = False
        self.is_dry = False
        self._is_profiling = False
        _listen_for_files()

    @contextlib.contextmanager
    def watching(self, is_on: bool = True) -> Iterator[None]:
        outer = _thread.watch
        try:
            self._switch(self if is_on else None)
            yield
        finally:
            self._switch(outer)

    def _switch(self, watch: "OutsideEffects | None") -> None:
        _thread.watch = watch
        is_wanted = watch is self and self.is_dry
        if is_wanted or self._is_profiling:
            self._is_profiling = is_wanted
            sys.setprofile(self._on_call if is_wanted else None)

    def _on_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            is_ours = str(frame.f_globals.get("__name__")).startswith("smarttune.")
            if not (is_ours or _is_harmless(function)):
                self._stop()
        # It would create its file before it reads any tensor.
        elif event == "call" and frame.f_code is torch.save.__code__:
            self._stop()


def _is_harmless(function: Any) -> bool:
    name = function.__name__
    owner = next((kind for kind in type(function.__self__).__mro__ if name in vars(kind)), None)
    module = function.__module__ or (owner or function.__self__).__module__
    return name not in _HARMFUL and str(module).partition(".")[0].lstrip("_") in _HARMLESS_MODULES


@functools.cache
def _listen_for_files() -> None:
    keep_dynamo_out(_on_audit, OutsideEffects._on_call)
    sys.addaudithook(_on_audit)


def _on_audit(event: str, args: tuple[Any, ...]) -> None:
    watch = _thread.watch
    if watch is not None and (event in _MAKING or (event == "open" and args[2] & _WRITING)):
        # An import writes bytecode, by its file's name and then by a descriptor.
        watch.has_begun_file |= not isinstance(args[0], int) and "__pycache__" not in str(args[0])


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


class Collectives:
    """The stand-in for the other ranks during one search."""

    def __init__(self, name: str, why_not_skipped: str = "") -> None:
        """With `why_not_skipped`, all-reduces are refused too."""
        self._name = name
        self._why_not_skipped = why_not_skipped
        # Why the function cannot be tuned. This stays, even if the function catches the error.
        self.refusal = ""
        # What the first whole call has skipped, what the present one has, and the tensors that it would have sent.
        self._usual: list[object] | None = None
        self._skipped: list[object] = []
        self.sent: list[torch.Tensor] = []
        self._keeps_sent = False

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        """The context around all calls of a search."""
        return _INTERCEPTION.in_place() if _has_peers() else contextlib.nullcontext()

    @contextlib.contextmanager
    def around_call(self, *, keeps_sent: bool = False) -> Iterator[None]:
        self._skipped = []
        self.sent = []
        self._keeps_sent = keeps_sent
        outer = _thread.collectives
        _thread.collectives = self
        try:
            yield
        finally:
            _thread.collectives = outer

    def compare_with_other_configs(self) -> None:
        """After a whole call, refuse a function whose collectives differ from those of its first one."""
        if self._usual is None:
            self._usual = self._skipped
        if self._skipped != self._usual:
            self._refuse("its collectives depend on the config, and ranks may choose different configs")

    def check_operator(self, name: str) -> None:
        if _OWN_COLLECTIVE.search(name) and _has_peers() and not name.startswith(_TORCHS_NAMESPACES):
            self._refuse(f"it talks to other ranks, in {name}")

    def raise_refusal(self) -> None:
        if self.refusal:
            mend = "Tune a function that has only this rank's work, and communicate outside it."
            raise TuningError(f"{self._name} cannot be tuned: {self.refusal}. {mend}")

    def skip(self, operator: Any, args: tuple[Any, ...], group: Any) -> Any:
        name = operator._schema.name
        if name not in _SKIPPED:
            self._refuse(f"it talks to other ranks, in {name}")
        if self._why_not_skipped:
            self._refuse(f"it talks to other ranks, in {name}{self._why_not_skipped}")
        tensors = args[0] if "allreduce" in name else []
        self._skipped.append((name, group.group_name, [(each.dtype, each.shape) for each in tensors]))
        if self._keeps_sent:
            self.sent += [each.detach().clone() for each in tensors]
        return finished_work(operator, tensors)

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self.raise_refusal()


def finished_work(operator: Any, outputs: Any) -> Any:
    """What an operator of `c10d` would give once it had filled these outputs."""
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(outputs)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (None, work, (outputs, work))[len(operator._schema.returns)]


def _has_peers() -> bool:
    return is_distributed() and dist.get_world_size() > 1


class _Interception:
    """Kernels in front of torch's own for communication. Compiled code and custom operators reach them too."""

    def __init__(self) -> None:
        self._users = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                self._register("c10d")
                self._register("symm_mem")
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _register(self, namespace: str) -> None:
        keep_dynamo_out(_intercept)
        library = self._undo.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for full_name in torch._C._dispatch_get_all_op_names():
            owner, _, name = full_name.partition("::")
            if owner == namespace and name != "check_for_nan" and "." not in name:
                operator = getattr(getattr(torch.ops, namespace), name).default
                library.impl(name, functools.partial(_intercept, operator), "BackendSelect", with_keyset=True)


_INTERCEPTION = _Interception()


def _intercept(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Other threads, groups of one rank, and the shapes that a compiler works out go on to torch."""
    if _thread.collectives is not None and not keys.has(torch.DispatchKey.Meta):
        boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
        group = dist.group.WORLD if boxed is None else dist.ProcessGroup.unbox(boxed)
        if group.size() > 1:
            return _thread.collectives.skip(operator, args, group)
    return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)


@contextlib.contextmanager
def noting_use_of_ranks(uses: list[bool]) -> Iterator[None]:
    """In a worker, which has no process group: add to `uses` whenever code asks for one, as `is_initialized` does."""
    world = dist.distributed_c10d._World
    with contextlib.ExitStack() as undo:
        patch(undo, world, "default_pg", property(lambda _: uses.append(True), world.default_pg.fset))
        yield
