"""Damaged entries in Triton's cache. Triton syncs no file, so a power failure or a partial copy can leave them cut off.

Triton would fail on such an entry for ever, and a search would take that for the config's own fault.
"""

import json
import struct
from pathlib import Path

from triton.runtime.cache import CacheManager, get_cache_manager

# The parts of a 64-bit ELF header that locate its two tables, which end the file.
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")


def checking_cache_manager(key: str) -> CacheManager:
    """Triton's own manager, to which a damaged entry is a missing one. Compiling then overwrites it."""
    manager = get_cache_manager(key)
    get_group = manager.get_group

    def get_whole_group(name: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] | None = get_group(name)
            return group if group and _is_whole([Path(path) for path in group.values()]) else None
        except (OSError, ValueError, struct.error):
            return None

    manager.get_group = get_whole_group
    return manager


def _is_whole(files: list[Path]) -> bool:
    for path in files:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    binaries = [path for path in files if path.suffix in (".cubin", ".hsaco")]
    return bool(binaries) and all(map(_is_whole_elf, binaries)) and all(path.stat().st_size for path in files)


def _is_whole_elf(path: Path) -> bool:
    with path.open("rb") as file:
        header = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = header
    end: int = max(segments_at + segments * segment_size, sections_at + sections * section_size)
    return magic == b"\x7fELF" and end <= path.stat().st_size
