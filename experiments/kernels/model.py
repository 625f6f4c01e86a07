"""A small hybrid language model from fla-core's and Liger-Kernel's operations, and one of `transformers`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Step = Callable[[], list[torch.Tensor]]
BATCH, LENGTH, HEADS, HEAD_SIZE, VOCABULARY = 4, 2048, 8, 128, 32_000
WIDTH = HEADS * HEAD_SIZE
PROMPT_LENGTHS = (128, 200, 512, 77)


class Block(nn.Module):  # type: ignore[misc]
    """A mixer of one kind, and a gated MLP."""

    def __init__(self, kind: str) -> None:
        from fla.modules import FusedRMSNormGated
        from liger_kernel.ops.layer_norm import LigerLayerNormFunction
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        super().__init__()
        self.kind = kind
        self.scales = nn.Parameter(torch.ones(3, WIDTH))
        self.rms_norm: Any = lambda x: LigerRMSNormFunction.apply(x, self.scales[0], 1e-6)
        self.layer_norm: Any = lambda x: LigerLayerNormFunction.apply(x, self.scales[1], self.scales[2] - 1, 1e-6)
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gated_norm = FusedRMSNormGated(HEAD_SIZE)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        normed = self.rms_norm(x)
        q, k, v, gate = (each(normed).unflatten(-1, (HEADS, HEAD_SIZE)) for each in self.inputs)
        x = x + self.out(self.gated_norm(self.mix(q, k, v, gate), gate).flatten(-2))
        normed = self.layer_norm(x)
        return x + self.down(LigerSiLUMulFunction.apply(*(each(normed) for each in self.up)))

    def mix(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        from fla.ops.delta_rule import chunk_delta_rule
        from fla.ops.gla import chunk_gla
        from liger_kernel.ops.rope import LigerRopeFunction

        if self.kind == "delta rule":
            return chunk_delta_rule(q, k, v, gate[..., 0].sigmoid(), use_qk_l2norm_in_kernel=True)[0]
        if self.kind == "gla":
            return chunk_gla(q, k, v, nn.functional.logsigmoid(gate) / 16)[0]
        angles = torch.arange(LENGTH, device=q.device)[None, :, None] / 100 * torch.ones(HEAD_SIZE, device=q.device)
        q, k = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), angles.cos(), angles.sin())
        return nn.functional.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True).transpose(1, 2)


def hybrid_step() -> Step:
    """A forward and backward pass, which gives the loss and all gradients."""
    from fla.ops import delta_rule, gla  # noqa: F401
    from liger_kernel.ops import rope, swiglu  # noqa: F401
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    torch.manual_seed(0)
    with torch.device("cuda"):
        blocks = [Block(kind) for kind in ("delta rule", "gla", "attention") * 2]
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)).bfloat16()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))

    def step() -> list[torch.Tensor]:
        logits = model(tokens[:, :-1]).flatten(0, 1)
        loss = LigerCrossEntropyFunction.apply(logits, tokens[:, 1:].flatten(), None)[0]
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return [loss.detach(), *(each for each in gradients if each is not None)]

    return step


def transformers_step() -> Step:
    """Qwen3-Next with random weights and Liger's kernels. For each prompt it gives the logits of three new tokens."""
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_next

    apply_liger_kernel_to_qwen3_next(fused_linear_cross_entropy=False)
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 4}
    config = transformers.Qwen3NextConfig(**sizes, mlp_only_layers=list(range(4)))
    with torch.device("cuda"):
        model: Any = transformers.Qwen3NextForCausalLM(config).bfloat16().eval()
        prompts = [torch.randint(VOCABULARY, (1, length)) for length in PROMPT_LENGTHS]

    def step() -> list[torch.Tensor]:
        found = []
        with torch.inference_mode():
            for prompt in prompts:
                output = model(prompt, use_cache=True)
                for at in range(3):
                    found.append(output.logits[:, -1])
                    output = model(prompt[:, at : at + 1], past_key_values=output.past_key_values, use_cache=True)
        return found

    return step


STEPS = {"hybrid": hybrid_step, "transformers": transformers_step}
