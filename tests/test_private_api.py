"""Private API of torch, Triton and Helion stays in the adapters. These tests cover what ruff's rules cannot see."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "smarttune"
ADAPTER = re.compile(r"(torch|triton)_compat/|integrations/(\w+_hooks|helion_entry|helion_source)\.py")
# Members of Triton's tuners and jit functions that have no underscore, and that its manual does not describe.
UNDOCUMENTED = {
    *("base_fn", "bench_time", "cache_results", "configs_timings", "configs_top_k", "early_config_prune", "nargs"),
    *("num_reps", "num_warmups", "perf_model", "prune_configs", "restore_copies", "use_cuda_graph"),
    *("user_defined_post_hook", "user_defined_pre_hook"),
    *("create_binder", "device_caches", "pre_run_hooks", "raw_src", "src", "starting_line_number", "used_global_vals"),
}
# Our own objects have these members too, so they count only on what is named like a kernel.
AMBIGUOUS = {"cache_key", "hash", "params"}
KERNEL = re.compile(r"(fn|function|kernel|tuner|\))$")
# By module, the private names of other libraries that it may use.
EXCEPTIONS = {
    "store/studies.py": {"_study_id"},
    "startup/_smarttune_startup.py": {"_inductor"},
    "sweeps/cluster.py": {"_dask"},
    "workers/process.py": {"_children", "_config"},
    # These name a user's jit function without importing Triton. An exported module cannot import the adapters either.
    "core/config.py": {"cache_key"},
    "core/fingerprints.py": {"src"},
    "export/python_template.py": {"cache_key"},
}
PYTHONS_OWN = {"_asdict", "_at_fork_reinit", "_exit", "_field_defaults", "_fields", "_getframe", "_replace"}


def last_name(node):
    """The name with which an expression ends, with "()" after it if that is called."""
    if isinstance(node, ast.Call):
        return f"{last_name(node.func)}()"
    return getattr(node, "attr", None) or getattr(node, "id", "")


def defined_names(tree):
    """The names that a module defines, as functions, classes, variables or attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and last_name(node.value) == "self":
            yield node.attr


def used_members(tree):
    """Each member that a module may use: its line, the name of its owner, and its name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and last_name(node.value) != "self":
            yield node.lineno, last_name(node.value), node.attr
        elif isinstance(node, ast.Call) and last_name(node.func).endswith("attr") and len(node.args) > 1:
            if isinstance(node.args[1], ast.Constant):
                yield node.lineno, last_name(node.args[0]), str(node.args[1].value)
        elif isinstance(node, ast.Subscript) and last_name(node.value) in ("vars()", "__dict__"):
            if isinstance(node.slice, ast.Constant):
                yield node.lineno, last_name(node.value), str(node.slice.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((node.lineno, "", word) for word in re.findall(r"(?<! as )\b_\w+", ast.unparse(node)))
        # A string may be the name of a private module or member. A short one is more likely a suffix.
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\w+(\.\w+)+|_[a-z]\w{4,}", str(node.value)):
            yield from ((node.lineno, "", part) for part in str(node.value).split(".") if part.startswith("_"))


def private_uses(tree, allowed):
    """The lines and names at which a module uses a private or undocumented member that is not `allowed`."""
    found = set()
    for line, owner, name in used_members(tree):
        is_private = re.match(r"_[A-Za-z]", name) and not name.startswith("_smarttune")
        is_undocumented = name in UNDOCUMENTED or (name in AMBIGUOUS and KERNEL.search(owner))
        if (is_private or is_undocumented) and name not in allowed:
            found.add((line, name))
    return sorted(found)


def test_only_the_adapters_use_private_api():
    files = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    trees = {name: ast.parse(path.read_text()) for name, path in files.items() if not ADAPTER.match(name)}
    ours = {name for tree in trees.values() for name in defined_names(tree) if name.startswith("_")}
    found = [
        f"smarttune/{file}:{line}: {name}"
        for file, tree in trees.items()
        for line, name in private_uses(tree, ours | PYTHONS_OWN | EXCEPTIONS.get(file, set()))
    ]
    assert not found, "Use an adapter for:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tuner.nargs = {}", "nargs"),
        ("self.function.params", "params"),
        ("innermost(kernel).hash", "hash"),
        ("getattr(tuner, 'early_config_prune', None)", "early_config_prune"),
        ("vars(tuner)['perf_model']", "perf_model"),
        ("vars(tuner).get('_do_bench')", "_do_bench"),
        ("importlib.import_module('torch._dynamo')", "_dynamo"),
        ("from torch.utils._device import DeviceContext", "_device"),
        ("torch._C  # noqa: SLF001", "_C"),
    ],
)
def test_each_way_to_a_private_member_is_found(source, name):
    assert private_uses(ast.parse(source), set()) == [(1, name)]
