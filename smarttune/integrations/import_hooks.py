"""The modules of other compilers that smarttune hooks into once they are imported. It imports none of them."""

# By compiler: each module to wait for, with the functions of `integrations` that then hook into it.
HOOKS = {
    "Helion": {"helion": ["helion.installed"]},
    "Inductor": {
        "torch._inductor.runtime.triton_heuristics": ["inductor.installed"],
        "torch._inductor.codegen.triton": ["inductor.compiling_ahead", "inductor.compiling_splits_together"],
        "torch._inductor.compile_fx": [
            "inductor.starting_workers_early",
            "inductor.tuning_graphs_together",
            "gemm.installed",
            "flex.installed",
        ],
    },
}
