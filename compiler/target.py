"""The facts of a processor, which is all that a schedule may know of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    triple: str
    cpu: str  # LLVM's name for the instruction set
    features: tuple[str, ...]  # what a processor needs, as /proc/cpuinfo names it
    vector_bytes: int
    registers: int  # vector registers
    l1_bytes: int  # data cache of one core
    l2_bytes: int
    l3_bytes: int  # what one process can count on
    l3_bytes_per_cycle: int  # for one core
    memory_bytes_per_cycle: int
