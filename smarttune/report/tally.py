"""The count of what an installation has tuned, in one process or in several, and its report."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from smarttune.core.config import counted
from smarttune.core.errors import printable

Kind = Literal["search", "store", "guess", "pending", "left", "note"]


class Event(NamedTuple):
    """Where a key has got its config from, or a kernel that was left to its compiler, or a line for the report."""

    kind: Kind
    kernel: str
    # The compiler whose kernel it is, or what else tells it from others of its name.
    owner: str = ""
    # A digest of the key.
    key: str = ""
    # The line. With a speedup over the baseline, it is the config that has it.
    text: str = ""
    speedup: float | None = None


class Tally:
    """The sum of events."""

    def __init__(self) -> None:
        self.on_event: Callable[[Event], object] = lambda event: None
        self.counts: Counter[Kind] = Counter()
        self.left: dict[str, list[str]] = {"Triton": [], "Helion": [], "Inductor": []}
        self._kernels: dict[tuple[str, str], None] = {}
        self._processes: set[int] = set()
        # The keys that are launched with a guess until their background search ends.
        self._pending: set[tuple[int, str, str, str]] = set()
        # By kernel and key, the speedup and the config.
        self._gains: dict[str, dict[str, tuple[float, str]]] = {}
        self._notes: dict[str, None] = {}

    @property
    def kernels(self) -> list[str]:
        return [name for name, _ in self._kernels]

    def add(self, event: Event, process: int = 0) -> None:
        self._processes.add(process)
        self.counts[event.kind] += 1
        if event.kind == "left":
            self.left[event.owner].append(event.kernel)
        elif event.kind == "note":
            self._notes[event.text] = None
        else:
            self._kernels[event.kernel, event.owner] = None
            place = process, event.kernel, event.owner, event.key
            (self._pending.add if event.kind == "pending" else self._pending.discard)(place)
            if event.speedup:
                self._gains.setdefault(event.kernel, {})[event.key] = event.speedup, event.text
        self.on_event(event)

    def __str__(self) -> str:
        counts = self.counts
        where = f" in {len(self._processes)} processes" if len(self._processes) > 1 else ""
        text = f"smarttune tuned {counted(len(self._kernels), 'kernel')}{where}: "
        text += f"{counts['search']} searched, {counts['store']} from the store"
        if counts["guess"]:
            text += f", {counts['guess']} without a stored winner"
        if self._pending:
            text += f", {len(self._pending)} still to be tuned in the background"
        for compiler, names in self.left.items():
            if names:
                text += f"; left to {compiler}: {', '.join(dict.fromkeys(names))}"
        gains = (f"{name}: {_describe_gain(list(by_key.values()))}" for name, by_key in self._gains.items())
        return "\n  ".join(map(printable, [text, *gains, *self._notes]))


def _describe_gain(gains: list[tuple[float, str]]) -> str:
    best, config = max(gains)
    low = f"{min(gains)[0]:.2f}x"
    high = f"{best:.2f}x"
    text = high if low == high else f"{low} to {high}"
    if len(gains) > 1:
        text += f" over {len(gains)} keys"
    if best == 1:
        return f"{text}, keeps its options"
    return f"{text}, at best with {config}" if len(gains) > 1 else f"{text}, with {config}"
