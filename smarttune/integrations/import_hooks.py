"""The modules of other compilers that smarttune hooks into once they are imported. It imports none of them."""

# By compiler: each module to wait for, with the function of our integration that then hooks into it.
HOOKS = {
    "Helion": {"helion": "installed"},
    "Inductor": {
        "torch._inductor.runtime.triton_heuristics": "installed",
        "torch._inductor.codegen.triton": "starting_workers_early",
    },
}
