"""The device properties that the planner uses."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

SM_REGISTERS = 65_536
"""The 32-bit registers per streaming multiprocessor (SM), on every supported device."""

MIN_SM_VERSION = 75
"""The lowest compute capability for which the tests compile the kernels."""


@dataclass(frozen=True)
class DeviceSpec:
    """The hardware limits of a CUDA device.

    Attributes
    ----------
    name : str
        The model name.
    sm_version : int
        The compute capability, as 10 × major + minor.
    memory, l2_bytes : int
        The sizes of global memory and of the L2 cache, in bytes.
    sm_count : int
        The number of streaming multiprocessors (SMs).
    shared_per_block, shared_per_sm : int
        The maximum shared memory, in bytes.
    threads_per_sm, blocks_per_sm : int
        The maximum numbers of resident threads and blocks.
    """

    name: str
    sm_version: int
    memory: int
    l2_bytes: int
    sm_count: int
    shared_per_block: int
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.sm_version}, {self.memory / GIB:.0f} GiB)"

    @property
    def precisions(self) -> tuple[str, ...]:
        """The supported precisions. "mixed" requires the 16-bit `mma` instruction of sm_80."""
        return ("float32", "float64", "mixed")[: 2 + (self.sm_version >= 80)]

    def compute_occupancy(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Return the number of resident blocks per SM, or 0 if one block exceeds a limit.

        A block has `threads` threads with `registers` registers each, and `shared_bytes` of shared
        memory. From sm_80 on, the driver reserves another 1 KiB per block.
        """
        if shared_bytes > self.shared_per_block:
            return 0
        by_shared = self.shared_per_sm // (shared_bytes + KIB * (self.sm_version >= 80))
        by_registers = SM_REGISTERS // (threads * (-(-registers // 8) * 8))
        return min(by_shared, by_registers, self.threads_per_sm // threads, self.blocks_per_sm)


CARDS = {
    75: DeviceSpec("T4", 75, 16 * GIB, 4 * MIB, 40, 64 * KIB, 64 * KIB, 1024, 16),
    80: DeviceSpec("A100", 80, 40 * GIB, 40 * MIB, 108, 163 * KIB, 164 * KIB, 2048, 32),
    90: DeviceSpec("H100", 90, 80 * GIB, 50 * MIB, 132, 227 * KIB, 228 * KIB, 2048, 32),
    120: DeviceSpec("RTX 5090", 120, 32 * GIB, 96 * MIB, 170, 99 * KIB, 100 * KIB, 1536, 24),
}
"""One `DeviceSpec` per compute capability (75, 80, 90, 120), to plan and compile without a GPU.

Examples
--------
>>> from bpgpu.backends.cuda.card import CARDS
>>> print(CARDS[90])
H100 (sm_90, 80 GiB)
"""
