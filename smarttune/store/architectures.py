"""The architecture of a GPU, for winners that were stored with only its name."""

import functools
import re

# Each pattern must match whole words of a device's name. The first that matches counts.
_KNOWN = {
    "sm_75": r"T4|RTX 20[678]0|TITAN RTX|Quadro RTX \d000",
    "sm_89": r"L4|L40S?|L20|RTX 40[6-9]0|Ada Generation",
    "sm_80": r"A100|A800|A30",
    "sm_86": r"A10G?|A16|A40|RTX A(2000|4000|4500|5000|5500|6000)|RTX 30[5-9]0",
    "sm_90": r"H100|H200|H800|H20|GH200",
    "sm_100": r"B100|B200|GB200",
    "sm_103": r"B300|GB300",
    "sm_120": r"RTX 50[6-9]0|RTX PRO \d+ Blackwell",
    "gfx90a": r"MI210|MI250X?",
    "gfx942": r"MI300[AX]|MI308X|MI325X",
    "gfx950": r"MI35[05]X",
}


@functools.lru_cache(maxsize=256)
def architecture_of(device: str) -> str:
    """A name such as "sm_90" or "gfx942", or "" if the device is not a well-known one."""
    if stated := re.fullmatch(r"Triton's interpreter \(compiled for (\w+)\)", device):
        return stated[1]
    return next((name for name, pattern in _KNOWN.items() if re.search(rf"\b({pattern})\b", device)), "")
