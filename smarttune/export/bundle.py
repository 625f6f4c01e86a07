"""The records of launches that an export gets, and the content of a bundle."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from smarttune.core.config import counted
from smarttune.export.selection import listed, note
from smarttune.store.bundles import Bundle, BundledBinary, bundle_content
from smarttune.store.exports import Export
from smarttune.store.records import Record, record_files
from smarttune.store.winner import Winner

Binaries = list[tuple[BundledBinary, Mapping[str, bytes]]]
# Gives the binaries of some records with their files, and the C modules by name.
Collect = Callable[[Sequence[Record]], tuple[Binaries, dict[str, bytes]]]


def records_to_export(exports: Iterable[Export], kernel: str, roots: Sequence[Path]) -> list[Record]:
    """The launches of `--kernel` in the records of the stores at `roots`, and in those of exports that have others."""
    stored = [Record.read(path) for root in roots for path in record_files(root=root)]
    loaded = [record for export in exports for record in export.records]
    known = set(map(_identities, stored)) if loaded else set()
    others = [each for each in loaded if not any(map(_identities(each).issubset, known))]
    selected = (
        replace(record, launches=[each for each in record.launches if fnmatch.fnmatchcase(each.kernel, kernel)])
        for record in stored + others
    )
    return [record for record in selected if record.launches]


def _identities(record: Record) -> frozenset[str]:
    return frozenset(launch.portable.identity for launch in record.launches)


def bundle_of(
    text: str,
    winners: Sequence[Winner],
    records: Sequence[Record],
    earlier: Iterable[Bundle],
    kernel: str,
    collect: Collect,
) -> tuple[bytes, int]:
    """The file's content, and how many binaries it has. Those of `earlier` bundles are carried over.

    `text` is the JSON export of the winners and the records.
    """
    # Collecting imports Triton, and only a store's own records name binaries.
    has_binaries = any(launch.binary for record in records for launch in record.launches)
    collected, modules = collect(records) if has_binaries else ([], {})
    binaries = {binary.launch.binary_identity: (binary, files) for binary, files in collected}
    for bundle in earlier:
        for binary in bundle.binaries:
            if fnmatch.fnmatchcase(binary.launch.kernel, kernel) and binary.launch.binary_identity not in binaries:
                binaries[binary.launch.binary_identity] = binary, bundle.files_of(binary)
        modules = {name: bundle.read_module(name) for name in bundle.modules} | modules
    kernels = {binary.launch.kernel for binary, _ in binaries.values()}
    # A tuned function's binaries go by the names of its kernels.
    of_kernels = (winner for winner in winners if winner.entry_point == "autotune" and "num_warps" in winner.config)
    if lacking := sorted({winner.kernel for winner in of_kernels} - kernels):
        count = counted(len(lacking), "kernel has", "kernels have")
        note(f"{count} winners but no binary: {listed(lacking, 3)}. Run it once in the mode tune, and export again")
    return bundle_content(text, binaries.values(), modules), len(binaries)
