"""Six kernels of different kinds, at the runs of neighbouring sizes that a server meets.

Each kernel's shapes are specialised alike, so that one binary serves them all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from experiments.kernels import Launch, Problem, powers

HEAD_SIZE = 128
KEY_HEADS = 8
QUERIES_PER_KEY = 4
# So many weights of a column share one scale.
SCALE_GROUP = 128


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.float16)


@triton.jit
def int4_matmul(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    SCALE_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A matmul with quantised weights. A byte of `packed` holds the weights of two neighbouring rows."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        tile = tl.load(x + rows * K + ks[None, :], rows < M, 0.0)
        pairs = tl.load(packed + (ks[:, None] // 2) * N + cols)
        levels = ((pairs >> (ks[:, None] % 2 * 4)) & 15) - 8
        weights = levels.to(tl.float16) * tl.load(scales + start // SCALE_GROUP * N + cols)
        acc = tl.dot(tile, weights, acc)
    tl.store(out + rows * N + cols, acc.to(tl.float16), rows < M)


def launch_int4_matmul(shape: tuple[int, ...], device: str) -> Launch:
    m, n, k = shape
    x = _random(device, m, k)
    packed = torch.randint(256, (k // 2, n), device=device, dtype=torch.uint8)
    scales = _random(device, k // SCALE_GROUP, n) / 256
    out = _random(device, m, n)

    def expected() -> torch.Tensor:
        levels = torch.stack([packed & 15, packed >> 4], 1).reshape(k, n).half() - 8
        return (x.float() @ (levels * scales.repeat_interleave(SCALE_GROUP, 0)).float()).half()

    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(m, meta["BLOCK_M"]), n // meta["BLOCK_N"]

    return Launch((x, packed, scales, out, m, n, k), grid, out, expected, {"SCALE_GROUP": SCALE_GROUP})


@triton.jit
def swiglu(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The first half of a gated MLP. Both weights are stored as N by K."""
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    cols = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, :]
    gated = tl.zeros((TOKENS, FEATURES), tl.float32)
    raised = tl.zeros((TOKENS, FEATURES), tl.float32)
    for start in range(0, K, DEPTH):
        ks = start + tl.arange(0, DEPTH)
        tile = tl.load(x + rows * K + ks[None, :], rows < M, 0.0)
        gated = tl.dot(tile, tl.load(gate + cols * K + ks[:, None]), gated)
        raised = tl.dot(tile, tl.load(up + cols * K + ks[:, None]), raised)
    tl.store(out + rows * N + cols, (gated * tl.sigmoid(gated) * raised).to(tl.float16), rows < M)


def launch_swiglu(shape: tuple[int, ...], device: str) -> Launch:
    m, n, k = shape
    x = _random(device, m, k)
    gate, up = (_random(device, n, k) * k**-0.5 for _ in range(2))
    out = _random(device, m, n)

    def expected() -> torch.Tensor:
        return (functional.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)).half()

    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(m, meta["TOKENS"]), n // meta["FEATURES"]

    return Launch((x, gate, up, out, m, n, k), grid, out, expected, {})


@triton.jit
def decode_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    S: int,
    scale: float,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """One new token for each sequence. A program serves the queries of one key head, and a slice of its values."""
    head = tl.program_id(1)
    rows = tl.arange(0, 16)[:, None]
    dims = tl.arange(0, D)
    own_dims = tl.program_id(0) * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH)[None, :]
    queries = tl.load(q + (head * QUERIES + rows) * D + dims[None, :], rows < QUERIES, 0.0)
    peak = tl.full((16,), float("-inf"), tl.float32)
    total = tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, VALUE_WIDTH), tl.float32)
    for start in range(0, S, KEYS):
        at = start + tl.arange(0, KEYS)
        keys = tl.load(k + (head * S + at[None, :]) * D + dims[:, None], at[None, :] < S, 0.0)
        scores = tl.where(at[None, :] < S, tl.dot(queries, keys) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        values = tl.load(v + (head * S + at[:, None]) * D + own_dims, at[:, None] < S, 0.0)
        acc = tl.dot(weights.to(tl.float16), values, acc * shrink[:, None])
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
    tl.store(out + (head * QUERIES + rows) * D + own_dims, (acc / total[:, None]).to(tl.float16), rows < QUERIES)


def launch_decode_attention(shape: tuple[int, ...], device: str) -> Launch:
    batch, length = shape
    heads = batch * KEY_HEADS
    q, out = (_random(device, heads, QUERIES_PER_KEY, HEAD_SIZE) for _ in range(2))
    k, v = (_random(device, heads, length, HEAD_SIZE) for _ in range(2))
    scale = HEAD_SIZE**-0.5
    return Launch(
        (q, k, v, out, length, scale),
        lambda meta: (HEAD_SIZE // meta["VALUE_WIDTH"], heads),
        out,
        lambda: ((q.float() @ k.float().mT * scale).softmax(2) @ v.float()).half(),
        {"D": HEAD_SIZE, "QUERIES": QUERIES_PER_KEY},
    )


@triton.jit(do_not_specialize=["P", "SIDE"])
def convolution(
    x: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    P: int,
    SIDE: int,
    C: int,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A padded 3x3 convolution as an implicit GEMM, over P pixels of square images with their channels last."""
    pixels = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    cols = tl.program_id(1) * FILTERS + tl.arange(0, FILTERS)[None, :]
    row = pixels // SIDE % SIDE
    column = pixels % SIDE
    steps = C // CHANNELS
    acc = tl.zeros((PIXELS, FILTERS), tl.float32)
    for step in range(9 * steps):
        tap = step // steps
        down = tap // 3 - 1
        right = tap % 3 - 1
        channels = step % steps * CHANNELS + tl.arange(0, CHANNELS)
        inside = (pixels < P) & (row + down >= 0) & (row + down < SIDE)
        inside &= (column + right >= 0) & (column + right < SIDE)
        tile = tl.load(x + (pixels + down * SIDE + right) * C + channels[None, :], inside, 0.0)
        acc = tl.dot(tile, tl.load(filters + (tap * C + channels[:, None]) * C + cols, cols < C, 0.0), acc)
    tl.store(out + pixels * C + cols, acc.to(tl.float16), (pixels < P) & (cols < C))


def launch_convolution(shape: tuple[int, ...], device: str) -> Launch:
    batch, side, channels = shape
    x, out = (_random(device, batch, side, side, channels) for _ in range(2))
    filters = _random(device, 3, 3, channels, channels) * (9 * channels) ** -0.5
    pixels = batch * side * side

    def expected() -> torch.Tensor:
        padded = functional.pad(x.float(), (0, 0, 1, 1, 1, 1))
        taps = [padded[:, i : i + side, j : j + side] @ filters[i, j].float() for i in range(3) for j in range(3)]
        return torch.stack(taps).sum(0).half()

    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(pixels, meta["PIXELS"]), triton.cdiv(channels, meta["FILTERS"])

    return Launch((x, filters, out, pixels, side, channels), grid, out, expected, {})


@triton.jit(do_not_specialize=["H"])
def rotary(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    T: int,
    H: int,
    D: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A rotary position embedding, which turns the two halves of each head against each other."""
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    heads = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[None, :, None]
    dims = tl.arange(0, D // 2)[None, None, :]
    cosines = tl.load(cos + tokens * (D // 2) + dims, tokens < T)
    sines = tl.load(sin + tokens * (D // 2) + dims, tokens < T)
    at = (tokens * H + heads) * D + dims
    inside = (tokens < T) & (heads < H)
    first = tl.load(x + at, inside).to(tl.float32)
    second = tl.load(x + at + D // 2, inside).to(tl.float32)
    tl.store(out + at, (first * cosines - second * sines).to(tl.float16), inside)
    tl.store(out + at + D // 2, (second * cosines + first * sines).to(tl.float16), inside)


def launch_rotary(shape: tuple[int, ...], device: str) -> Launch:
    tokens, heads = shape
    x, out = (_random(device, tokens, heads, HEAD_SIZE) for _ in range(2))
    angles = torch.randn(tokens, 1, HEAD_SIZE // 2, device=device)
    cos = angles.cos()
    sin = angles.sin()

    def expected() -> torch.Tensor:
        first, second = x.float().chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).half()

    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(heads, meta["HEADS"]), triton.cdiv(tokens, meta["TOKENS"])

    return Launch((x, cos, sin, out, tokens, heads), grid, out, expected, {"D": HEAD_SIZE})


@triton.jit
def _chain(decay: tl.tensor, state: tl.tensor, next_decay: tl.tensor, next_state: tl.tensor) -> Any:
    return decay * next_decay, state * next_decay + next_state


@triton.jit
def linear_scan(
    decays: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    T: int,
    D: int,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """The recurrence `out[t] = decays[t] * out[t - 1] + x[t]`, a chunk of steps at a time."""
    lanes = tl.program_id(1) * T * D + tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :]
    steps = tl.arange(0, STEPS)[:, None]
    carry = tl.zeros((1, LANES), tl.float32)
    for start in tl.range(0, T, STEPS, num_stages=PREFETCH):
        at = (start + steps) * D + lanes
        inside = start + steps < T
        decay = tl.load(decays + at, inside, 0.0).to(tl.float32)
        added = tl.load(x + at, inside, 0.0).to(tl.float32)
        faded, states = tl.associative_scan((decay, added), 0, _chain)
        states += faded * carry
        tl.store(out + at, states.to(tl.float16), inside)
        carry = tl.sum(tl.where(steps == STEPS - 1, states, 0.0), 0)[None, :]


def launch_linear_scan(shape: tuple[int, ...], device: str) -> Launch:
    batch, length, width = shape
    decays = _random(device, *shape).sigmoid()
    x, out = (_random(device, *shape) for _ in range(2))

    def expected() -> torch.Tensor:
        states = x.float()
        for step in range(1, length):
            states[:, step] += decays[:, step] * states[:, step - 1]
        return states.half()

    return Launch((decays, x, out, length, width), lambda meta: (width // meta["LANES"], batch), out, expected, {})


SERVING_PROBLEMS = {
    "int4_matmul": Problem(
        int4_matmul,
        {
            "BLOCK_M": powers(16, 128),
            "BLOCK_N": powers(32, 256),
            "BLOCK_K": powers(32, 128),
            "num_warps": powers(2, 8),
            "num_stages": [2, 3, 4],
        },
        [(m, 4096, 4096) for m in (128, 16, 32, 48, 64, 96, 192, 256, 384, 512)]
        + [(m, 11008, 2048) for m in (16, 64, 256, 1024)],
        launch_int4_matmul,
    ),
    "swiglu": Problem(
        swiglu,
        {
            "TOKENS": powers(16, 256),
            "FEATURES": powers(32, 256),
            "DEPTH": powers(32, 128),
            "num_warps": [4, 8],
            "num_stages": [2, 3, 4, 5],
        },
        [(m, 5632, 2048) for m in (256, 16, 32, 64, 96, 128, 160, 192, 320, 384, 512, 768, 1024, 2048)],
        launch_swiglu,
        lambda config: config["TOKENS"] * config["FEATURES"] <= 16384,
    ),
    "decode_attention": Problem(
        decode_attention,
        {
            "KEYS": powers(16, 256),
            "VALUE_WIDTH": powers(32, 128),
            "num_warps": powers(1, 8),
            "num_stages": [1, 2, 3, 4],
        },
        [(batch, 1024) for batch in (16, 1, 2, 4, 8, 12, 24, 32, 64)] + [(8, length) for length in (272, 2048, 4096)],
        launch_decode_attention,
    ),
    "convolution": Problem(
        convolution,
        {
            "PIXELS": powers(32, 256),
            "FILTERS": powers(32, 256),
            "CHANNELS": powers(16, 64),
            "num_warps": [4, 8],
            "num_stages": [2, 3, 4, 5],
        },
        [(batch, *layer) for layer in ((28, 128), (56, 64), (14, 256)) for batch in (16, 4, 8, 32)],
        launch_convolution,
    ),
    "rotary": Problem(
        rotary,
        {"TOKENS": powers(1, 64), "HEADS": powers(1, 32), "num_warps": powers(1, 16)},
        [(tokens, 32) for tokens in (2048, 128, 256, 512, 768, 1024, 4096, 8192)]
        + [(tokens, heads) for heads in (8, 40) for tokens in (1024, 4096)],
        launch_rotary,
        lambda config: config["TOKENS"] * config["HEADS"] <= 256,
    ),
    "linear_scan": Problem(
        linear_scan,
        {"STEPS": powers(8, 256), "LANES": powers(8, 128), "PREFETCH": [1, 2, 3], "num_warps": powers(1, 8)},
        [(batch, 1024, 2048) for batch in (4, 1, 2, 3, 6, 8)]
        + [(2, length, 1024) for length in (256, 512, 2048, 4096)],
        launch_linear_scan,
        lambda config: config["STEPS"] * config["LANES"] <= 4096,
    ),
}
