"""What the kernels need to know about the GPU that they run on."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from splitserve.core.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Card:
    device: torch.device
    capability: int  # 80 for sm_80
    processors: int
    shared_bytes: int  # the most shared memory that one program may take

    @classmethod
    def current(cls) -> "Card":
        device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        if capability < 80:
            raise StartupError(f"the GPU is sm_{capability}; sm_80 or newer is needed")
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(
            device=device,
            capability=capability,
            processors=properties.multi_processor_count,
            shared_bytes=limits["max_shared_mem"],
        )

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def early_launch(self) -> dict[str, bool]:
        """Launch options for a kernel that calls `await_inputs`.

        From sm_90 on, a kernel can be started while the one before it runs, which hides the
        launch. That is a large part of the cost of a decode step's small kernels.
        """
        return dict.fromkeys(("EARLY", "launch_pdl"), self.capability >= 90)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the one before to end.

    Every program calls it, and before it reads only what no kernel writes: weights, and the
    arrays that the host staged.
    """
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for each pointer's line of 128 bytes in the L2 cache, and do not wait for it."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
