"""The recorded lists of fla, Liger and mamba: `libraries.jsonl`, which has a line for each list at each shape."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from smarttune.calls.compile_cost import Workload

LISTS_FILE = Path(__file__).parent / "libraries.jsonl"


class Binary(NamedTuple):
    """One config of a list. A kernel with no tuner has a list of one, whose config is only its launch options."""

    config: Mapping[str, Any]
    workload: Workload
    status: str
    compile_s: float
    ms: float | None = None
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None

    @property
    def options(self) -> tuple[int, int]:
        return self.config["num_warps"], self.config["num_stages"]


@dataclass(frozen=True)
class RecordedList:
    """The configs of one kernel, as one operation has launched it."""

    operation: str
    # The kernel's module and name.
    kernel: str
    # The constants that all configs share.
    constants: Mapping[str, Any]
    binaries: Sequence[Binary]

    @property
    def library(self) -> str:
        return self.kernel.partition(".")[0]

    @property
    def family(self) -> str:
        """Kernels that may have been copied from each other: a folder of `fla.ops`, `fla.modules`, or a library."""
        if self.library != "fla":
            return self.library
        return ".".join(self.kernel.split(".")[: 3 if self.kernel.startswith("fla.ops") else 2])

    def to_line(self) -> str:
        """Each row has a config's values, the place of its workload, and the other fields of a `Binary`."""
        names = list(dict.fromkeys(name for each in self.binaries for name in each.config))
        workloads = list(dict.fromkeys(each.workload for each in self.binaries))
        rows = [
            [list(map(each.config.get, names)), workloads.index(each.workload), *each[2:]] for each in self.binaries
        ]
        about = {"operation": self.operation, "kernel": self.kernel, "constants": self.constants}
        return json.dumps(about | {"names": names, "workloads": workloads, "rows": rows}, separators=(",", ":")) + "\n"

    @classmethod
    def from_line(cls, line: str) -> "RecordedList":
        data = json.loads(line)
        binaries = [
            Binary(dict(zip(data["names"], values, strict=True)), Workload(*data["workloads"][place]), *results)
            for values, place, *results in data["rows"]
        ]
        return cls(data["operation"], data["kernel"], data["constants"], binaries)


def read_lists() -> list[RecordedList]:
    return list(map(RecordedList.from_line, LISTS_FILE.read_text().splitlines()))
