"""Describing a call to the timing worker: the memory to copy, how it gets there, and how each part is checked."""

import contextlib
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from smarttune.bench import driver
from smarttune.bench.launch import (
    Content,
    DeviceSource,
    FileSource,
    Fill,
    Output,
    Pointer,
    Problem,
    RandomInputs,
    Region,
    Source,
    item_bytes,
)
from smarttune.bench.machine import wait_for_gpu
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Block, Layout, Workspace, span_bytes, unwrap
from smarttune.core.checks import Tolerance
from smarttune.core.host import Environment

# Large tensors are copied and compared in pieces of this size, which bounds the temporary memory.
CHUNK_BYTES = 1 << 26


class Staging:
    """The files and IPC handles that pass tensors to a timing worker. They stay valid until `close`."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        # It stands for the search in the timing worker.
        self.name = uuid.uuid4().hex
        self._folder = folder
        self._files: list[Path] = []
        self._held: list[torch.Tensor] = []

    def share(self, content: torch.Tensor, *, in_caller: bool) -> Source:
        if content.is_cuda:
            wait_for_gpu(content.device.index)
            # Expandable segments and cudaMallocAsync give memory that has no IPC handle.
            with contextlib.suppress(driver.DriverError), driver.current_context(content.device.index):
                handle, offset = (b"", 0) if in_caller else driver.export_memory(content.data_ptr())
                self._held.append(content)
                return DeviceSource(content.data_ptr(), handle, offset)
        return self.write(content)

    def write(self, content: torch.Tensor) -> FileSource:
        path = self._folder() / uuid.uuid4().hex
        self._files.append(path)
        with path.open("wb") as file:
            for chunk in content.split(CHUNK_BYTES):
                # A tensor that numpy has seen can never be resized again, so numpy gets a copy.
                file.write(chunk.to("cpu", copy=True).numpy().data)
        return FileSource(str(path), content.numel())

    def close(self) -> None:
        self._held.clear()
        for path in self._files:
            path.unlink(missing_ok=True)


class Planner:
    """The builder of one `Problem`, which decides how each part of the memory is checked."""

    def __init__(self, layout: Layout, rules: OutputRules, staging: Staging, in_place: Collection[int] | None) -> None:
        """In the caller's process, `in_place` has the blocks that are not copied. For a worker it is None."""
        self._layout = layout
        self._staging = staging
        self._in_place = in_place or ()
        self._in_caller = in_place is not None
        self._checks = rules.checks
        self._expected = rules.expected
        self._voted: list[Output] = []
        self._reduced: list[Output] = []
        self._expected_values: dict[Output, Source] = {}

    def problem(self, gpu: bytes | None, timer: str, environment: Environment, *, has_functions: bool) -> Problem:
        contents = self._plan_outputs()
        workspaces = self._layout.workspaces
        regions = [self._region(index, workspaces.get(index)) for index in self._region_indices]
        return Problem(
            id=uuid.uuid4().hex,
            search=self._staging.name,
            regions=tuple(regions),
            contents=tuple(contents),
            outputs=tuple(self._voted),
            expected=self._expected_values,
            reduced=tuple(self._reduced),
            is_checked=self._checks.is_on,
            gpu=gpu,
            in_caller=self._in_caller,
            timer=timer,
            has_functions=has_functions,
            environment=environment,
        )

    def random_inputs(self, name: str, fills: Mapping[int, tuple[Fill, ...]]) -> RandomInputs:
        """In place of `problem`: the checks for launches on these values."""
        self._plan_outputs()
        return RandomInputs(name, fills, tuple(self._voted), self._expected_values, tuple(self._reduced))

    def fill(self, content: torch.Tensor, index: int, pattern: torch.Tensor) -> Fill:
        """`content` has the bytes of that block which the pattern is to replace."""
        start = content.data_ptr() - self._layout.blocks[index].start
        return Fill((start, start + len(content)), self._staging.write(pattern))

    @property
    def _region_indices(self) -> list[int]:
        return sorted({*range(len(self._layout.blocks)), *self._layout.workspaces})

    def _plan_outputs(self) -> list[Output]:
        """Gives everything in the regions, whether it is checked or not."""
        contents = []
        for index in self._region_indices:
            workspace = self._layout.workspaces.get(index)
            if workspace is None:
                contents += self._layout.outputs(index)
                self._plan_block(index, self._layout.blocks[index])
                continue
            count = workspace.size // item_bytes(workspace.dtype)
            whole = Output(workspace.name, Pointer(index, 0, workspace.dtype), count)
            contents.append(whole)
            if workspace.is_returned and workspace.name in self._expected:
                self._plan_expected_return(whole)
            elif workspace.is_argument:
                self._plan(whole)
        return contents

    def _region(self, index: int, workspace: Workspace | None) -> Region:
        layout = self._layout
        if index >= len(layout.blocks):
            assert workspace is not None
            content: Content = "poison" if workspace.is_returned else "zeros"
            return Region(workspace.name, workspace.size, 0, content, (0, workspace.size))
        block = layout.blocks[index]
        if workspace is not None:
            source = self._staging.write(block.content())
            return Region(block.name, workspace.size, block.start, source, (0, workspace.size))
        in_place = index in self._in_place
        on_host = block.device != layout.device
        shared = DeviceSource(block.start) if in_place else self._share(block.content())
        addresses = layout.addresses_in(index)
        return Region(block.name, block.size, block.start, shared, block.shown, on_host, addresses, in_place=in_place)

    def _plan_block(self, index: int, block: Block) -> None:
        """Views that the user has named are checked by themselves. The vote is on the rest of the block."""
        named = {n: view for n, view in block.views if n in self._expected or self._checks.rule_for(n) is not None}
        for name, view in named.items():
            if unwrap(view).numel():
                self._plan(self._layout.output(name, view), unwrap(view))
        others = [name for name, _ in block.views if name not in named]
        if not named:
            self._voted += self._layout.outputs(index)
        elif others:
            rest = torch.ones(block.size, dtype=torch.uint8, device=self._device_for(block))
            for view in map(unwrap, named.values()):
                _bytes_of(view, rest, view.data_ptr() - block.start).fill_(0)
            for output in self._layout.outputs(index):
                mask = rest[output.start.offset :][: output.size : item_bytes(output.start.dtype)].contiguous()
                if output.name not in named and mask.any():
                    name = " and ".join(dict.fromkeys(others)) if output.name == block.name else output.name
                    self._voted.append(replace(output, name=name, mask=self._share(mask)))

    def _plan(self, output: Output, view: torch.Tensor | None = None) -> None:
        rule = self._checks.rule_for(output.name)
        if rule is False:
            return
        if callable(rule):
            self._reduced.append(output)
            return
        output = replace(output, tolerance=rule if isinstance(rule, Tolerance) else None)
        if view is not None and not view.is_contiguous():
            mask = torch.zeros(span_bytes(view), dtype=torch.uint8, device=self._device_for(view))
            _bytes_of(view, mask, 0).fill_(1)
            mask = mask[:: item_bytes(output.start.dtype)].contiguous()
            output = replace(output, mask=self._share(mask))
        if output.name not in self._expected or view is None:
            self._voted.append(output)
            return
        values = self._expected[output.name].detach().resolve_conj().resolve_neg()
        if not (view.is_contiguous() and values.is_contiguous() and values.dtype == view.dtype):
            values = _laid_out_like(view, values, self._device_for(values))
        self._expected_values[output] = self._share(values.reshape(-1).view(torch.uint8))

    def _plan_expected_return(self, whole: Output) -> None:
        """The region holds the returned elements in order, so it is compared as a contiguous tensor is."""
        values = self._expected[whole.name]
        dtype = getattr(torch, whole.start.dtype)
        view = torch.empty(values.shape, dtype=dtype, device="meta")
        if callable(self._checks.rule_for(whole.name)):
            self._plan(whole)
        elif 0 < view.nbytes <= whole.size:
            self._plan(replace(whole, count=view.nbytes // item_bytes(whole.start.dtype)), view)

    def _share(self, content: torch.Tensor) -> Source:
        return self._staging.share(content, in_caller=self._in_caller)

    def _device_for(self, beside: Block | torch.Tensor) -> torch.device | str:
        """Where to allocate a temporary tensor. If trials run in place, the GPU may be full."""
        return "cpu" if self._in_place else beside.device


def _bytes_of(view: torch.Tensor, flags: torch.Tensor, offset: int) -> torch.Tensor:
    """The part of `flags`, which has one flag for each byte, that covers the view's elements."""
    size = view.element_size()
    return flags.as_strided((*view.shape, size), (*(stride * size for stride in view.stride()), 1), offset)


def _laid_out_like(view: torch.Tensor, values: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A flat tensor that holds the values at the view's strides."""
    # Along a broadcast dimension there is one element.
    single = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())
    laid_out = torch.zeros(span_bytes(view) // view.element_size(), dtype=view.dtype, device=device)
    laid_out.as_strided(values[single].shape, view.stride()).copy_(values[single])
    return laid_out
