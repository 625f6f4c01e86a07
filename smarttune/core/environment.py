"""Long-lived workers follow the caller's environment, which may have changed since they started."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

# A blocking launch returns only when the kernel ends, so a worker could not enforce the launch's time limit.
NON_BLOCKING = {"CUDA_LAUNCH_BLOCKING": "0", "HIP_LAUNCH_BLOCKING": "0", "AMD_SERIALIZE_KERNEL": "0"}
# Each worker has its own value of these.
_WORKERS_OWN = ("TMPDIR", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", *NON_BLOCKING)


@dataclass(frozen=True)
class Environment:
    """A snapshot of the caller's environment variables, import path and working directory."""

    variables: dict[str, str]
    import_path: tuple[str, ...]
    folder: str

    @classmethod
    def capture(cls) -> "Environment":
        variables = {name: value for name, value in os.environ.items() if name not in _WORKERS_OWN}
        return cls(variables, tuple(sys.path), str(Path.cwd()))

    def apply(self) -> None:
        for name in os.environ.keys() - self.variables.keys() - set(_WORKERS_OWN):
            del os.environ[name]
        os.environ.update(self.variables)
        sys.path[:] = self.import_path
        os.chdir(self.folder)
