"""Counting the work in a kernel's TTGIR, for the model that predicts the rest of its compilation.

LLVM and ptxas see one thread's program, in which an operation on a tensor is unrolled over the elements that the thread
holds. So most features are sums of elements per thread, each over one kind of operation. The text is read loosely: an
operation or a layout that is not known here is counted roughly, and never raises.
"""

import functools
import math
import re

# The first pattern that matches an operation's name gives its kind.
_KINDS = {
    "views": r"splat|broadcast|expand_dims|constant|reshape|trans|memdesc|yield|return|_wait|scf\.",
    "copies": r"async_copy|to_local",
    "shared": r"local_",
    "loads": r"load",
    "stores": r"store",
    "atomics": r"atomic",
    "conversions": r"convert_layout",
    "reductions": r"reduce",
    "scans": r"scan",
    "library": r"extern|math\.(erf|sin|cos|log|sqrt)|mulhi",
    "divisions": r"arith\.(div|rem)|math\.",
    "casts": r"arith\.(extf|truncf|\w+to\w+)|fp_to_fp",
    "floats": r"arith\.\w+f$",
    "pointers": r"addptr",
    "integers": r"",
}
FEATURES = (
    *_KINDS,
    "accesses",  # Instructions that reach global memory, each of which moves a vector of elements.
    "shuffles",  # Rows that a thread reduces or scans together with other threads.
    "mmas",  # Tensor-core instructions.
    "fmas",  # Multiply-adds of the dots that use no tensor core.
    "operations",  # All operations, whatever their size.
    "carried",  # The most elements that a loop carries from one iteration to the next.
    "largest",  # The elements of the largest tensor.
    "warps",
    "is_amd",
)

_OPERATION = re.compile(r'\s*(?:%[^=]+= )?"?([a-z_]+\.[\w.]+)')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)[^#]*(#ttg\.\w+<\{[^}]*\}>(?:\}>)*|#\w+)")
_FIRST_SHAPE = re.compile(r" : [^<]*<((?:\d+x)+)")


def ir_features(ttgir: str) -> dict[str, int]:
    layouts = _Layouts(ttgir)
    counts = dict.fromkeys(FEATURES, 0.0)
    # An operation with a region, such as a reduction, has its types on the line that closes the region.
    unclosed: list[str] = []
    for line in ttgir.splitlines():
        if line.lstrip().startswith("}) :") and unclosed:
            name = unclosed.pop()
        elif found := _OPERATION.match(line):
            name = found[1]
            counts["operations"] += 1
            if line.endswith("({"):
                unclosed.append(name)
                continue
        else:
            continue
        tensors = _TENSOR.findall(line)
        if not tensors:
            continue
        elements = [layouts.elements(*tensor) for tensor in tensors]
        kind = _kind_of(name)
        counts["largest"] = max(counts["largest"], *elements)
        if name.endswith("dot") and (left := _FIRST_SHAPE.search(line)):
            depth = _sizes(left[1])[-1]
            layout = layouts.resolved(tensors[-1][1])
            if "blocked" in layout:
                counts["fmas"] += elements[-1] * depth
            else:
                tile = [*_numbers(layout, "instrShape"), 16, 8]
                rows = 16 if "nvidia" in layout else tile[0]
                counts["mmas"] += elements[-1] * layouts.lanes / (rows * tile[1]) * depth / 16
            continue
        counts[kind] += max(elements)
        if kind in ("copies", "loads", "stores", "atomics"):
            counts["accesses"] += elements[0] / max(_numbers(layouts.resolved(tensors[0][1]), "sizePerThread") or [1])
        elif kind in ("reductions", "scans"):
            counts["shuffles"] += elements[-1] if len(elements) > 1 else 1
        elif name == "scf.for":
            counts["carried"] = max(counts["carried"], sum(elements))
    counts |= {"warps": layouts.warps, "is_amd": '"hip:' in ttgir}
    return {name: round(count) for name, count in counts.items()}


class _Layouts:
    """The layouts of one module, which say how a tensor's elements are dealt out to the threads."""

    def __init__(self, ttgir: str) -> None:
        self._aliases = dict(re.findall(r"^(#\w+) = (.*)", ttgir, re.MULTILINE))
        options = dict(re.findall(r'"ttg\.(num-warps|threads-per-warp)" = (\d+)', ttgir))
        self.warps = int(options.get("num-warps", 4))
        self.lanes = int(options.get("threads-per-warp", 32))
        self.elements = functools.cache(self._elements)

    def resolved(self, layout: str) -> str:
        """The layout with its name and its parent's name spelled out."""
        return re.sub(r"#\w+\b(?!\.)", lambda name: self._aliases.get(name[0], ""), layout)

    def _elements(self, shape: str, name: str) -> float:
        """The elements that each thread holds. Threads hold copies of a tensor that is smaller than its layout."""
        sizes = _sizes(shape)
        layout = self.resolved(name)
        each, lanes, warps = (_numbers(layout, key) for key in ("sizePerThread", "threadsPerWarp", "warpsPerCTA"))
        if not lanes and len(warps) == 2:
            each = [2, 2]
            lanes = [8, self.lanes // 8]
        for dimension in reversed(re.findall(r"dim = (\d)", layout)):
            each, lanes, warps = (part[: int(dimension)] + part[int(dimension) + 1 :] for part in (each, lanes, warps))
        if not len(sizes) == len(each) == len(lanes) == len(warps):
            return max(math.prod(sizes) / (self.warps * self.lanes), 1)
        if (operand := re.search(r"opIdx = ([01])", layout)) and len(sizes) > 1:
            # A dot's operand is not split among warps along K, nor among lanes if no tensor core is used.
            depth = -1 - int(operand[1])
            warps[depth] = 1
            lanes[depth] = 1 if "blocked" in layout else lanes[depth]
        parts = zip(sizes, each, lanes, warps, strict=True)
        return math.prod(max(size / (lane * warp), min(own, size)) for size, own, lane, warp in parts)


@functools.cache
def _kind_of(name: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))


def _sizes(shape: str) -> list[int]:
    return list(map(int, shape.split("x")[:-1]))


def _numbers(layout: str, key: str) -> list[int]:
    found = re.search(rf"{key} = \[([\d, ]+)\]", layout)
    return list(map(int, found[1].split(","))) if found else []
