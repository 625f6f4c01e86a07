"""Trials touch copies that keep the arguments' layout, and leave the caller's tensors alone."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import smarttune
from tests.kernel.parts import BLOCKS, over_n, statuses, tune_double, vectors

ALL_OK = ["ok"] * 3


@triton.jit
def total_and_scale(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n, 0.0)
    tl.atomic_add(total, tl.sum(value))
    tl.store(x + at, value * 3, at < n)


@pytest.mark.parametrize("checked", [True, False])
def test_an_atomic_sum_and_an_in_place_scale_start_afresh_at_every_launch(device, checked):
    x, total = torch.rand(200, device=device), torch.ones(1, device=device)
    before = x.clone()
    expected = {"x": x * 3, "total": total + x.sum()} if checked else None
    result = smarttune.optimize(total_and_scale, (x, total, 200), over_n, space=BLOCKS, expected=expected)
    assert statuses(result) == ALL_OK
    assert torch.equal(x, before)
    assert total.item() == 1


@triton.jit
def takes_a_ticket(counter, out, n, BLOCK: tl.constexpr):
    # A launch that finds the counter moved on writes far out of bounds.
    tl.store(out + tl.atomic_add(counter, 1).to(tl.int64) * 2**40, 1.0)


def test_timed_launches_find_the_state_that_the_first_found(device):
    args = torch.zeros(1, dtype=torch.int32, device=device), torch.zeros(1, device=device), 1
    assert statuses(smarttune.optimize(takes_a_ticket, args, (1,), space=BLOCKS)) == ALL_OK


@triton.jit
def strided_add(x, y, bias, out, n, strides, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at * strides[0], at < n) + tl.load(y + at * strides[1], at < n)
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + at * strides[2], value, at < n)


@pytest.mark.parametrize("checked", [True, False])
def test_strided_offset_and_broadcast_views_of_one_storage_and_a_none(device, checked):
    table = torch.randn(301, 3, device=device, dtype=torch.float16)
    x, y, out = table[1:, 0], torch.randn(1, device=device, dtype=torch.float16).expand(300), table[1:, 2]
    before = table.clone()
    args = x, y, None, out, 300, (3, 0, 3)
    result = smarttune.optimize(strided_add, args, over_n, space=BLOCKS, expected={"out": x + y} if checked else None)
    assert statuses(result) == ALL_OK
    assert torch.equal(table, before)


@triton.jit
def sees_layout(first, second, out, n, BLOCK: tl.constexpr):
    tl.store(first + 5, 42)
    tl.debug_barrier()
    tl.store(out, tl.load(second + 2, volatile=True).to(tl.int64))
    tl.store(out + 1, second.to(tl.int64) % 512)


def test_copies_keep_aliasing_and_alignment(device):
    first = torch.zeros(16, dtype=torch.int32, device=device)
    second, out = first[3:], torch.zeros(2, dtype=torch.int64, device=device)
    expected = {"out": torch.tensor([42, second.data_ptr() % 512])}
    result = smarttune.optimize(sees_layout, (first, second, out, 1), (1,), space=BLOCKS, expected=expected)
    assert statuses(result) == ALL_OK
    assert not first.any()


Pair = collections.namedtuple("Pair", "source target")


@triton.jit
def copy_pair(pair, nothing, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pair.target + at, tl.load(pair.source + at, at < n), at < n)


def test_tensors_in_a_tuple_an_empty_tensor_and_one_that_needs_gradients(device):
    x, out, n = vectors(device)
    args = Pair(x.requires_grad_(), out), torch.empty(0, device=device), n
    result = smarttune.optimize(copy_pair, args, over_n, space=BLOCKS, expected={"pair[1]": x})
    assert statuses(result) == ALL_OK
    assert not torch.equal(x, out)


@pytest.mark.contract
def test_a_reinterpreted_tensor(device):
    x, out, n = vectors(device)
    as_floats = (triton.reinterpret(tensor.view(torch.int32), tl.float32) for tensor in (x, out))
    assert statuses(tune_double((*as_floats, n), expected={"out": (2 * x).view(torch.int32)})) == ALL_OK


@triton.jit
def grouped_increment(table, n, BLOCK: tl.constexpr, STEP: tl.constexpr = 1):
    member = tl.load(table + tl.program_id(1)).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(member + at, tl.load(member + at, at < n) + STEP, at < n)


def test_tensors_reached_through_a_table_of_addresses_are_copied_and_checked(device):
    members = [torch.zeros(300, device=device) for _ in range(2)]
    table = torch.tensor([member.data_ptr() for member in members], device=device)
    configs = [triton.Config({"BLOCK": block, "STEP": step}) for block, step in [(64, 1), (128, 1), (256, 1), (512, 2)]]
    with pytest.warns(smarttune.TuningWarning, match=r"the tensor at table\[\d\] is not what most"):
        result = smarttune.optimize(grouped_increment, (table, 300), lambda meta: (*over_n(meta), 2), configs=configs)
    assert statuses(result) == [*ALL_OK, "wrong_result"]
    assert not any(member.any() for member in members)


def test_a_pre_hook_runs_once_for_each_config_on_copies(device):
    x, total = torch.rand(200, device=device), torch.full((1,), 99.0, device=device)
    seen = []

    def zero(args):
        seen.append((args["BLOCK"], args["total"].item()))
        args["total"].zero_()

    configs = [triton.Config({"BLOCK": block}, pre_hook=zero) for block in BLOCKS["BLOCK"]]
    result = smarttune.optimize(
        total_and_scale, (x, total, 200), over_n, configs=configs, expected={"total": x.sum()[None]}
    )
    assert statuses(result) == ALL_OK
    assert sorted(seen) == [(64, 99), (128, 99), (256, 99)]
    assert total.item() == 99


@triton.jit
def through_descriptors(source, out, n, BLOCK: tl.constexpr):
    target = tl.make_tensor_descriptor(out, [n, 32], [32, 1], [BLOCK, 32])
    target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)


@pytest.mark.contract
def test_host_descriptors_shaped_by_a_hook_and_device_descriptors(device):
    x, out = torch.randn(300, 32, device=device), torch.zeros(300, 32, device=device)
    source = TensorDescriptor.from_tensor(x, [1, 32])

    def shape_block(args):
        args["source"].block_shape = [args["BLOCK"], 32]

    configs = [triton.Config({"BLOCK": block}, pre_hook=shape_block) for block in BLOCKS["BLOCK"]]
    result = smarttune.optimize(
        through_descriptors, (source, out, 300), over_n, configs=configs, expected={"out": x + 1}
    )
    assert statuses(result) == ALL_OK
    assert source.block_shape == [1, 32]
