"""Compile the kernels for sm_90, which needs no GPU, and print the size of each binary."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from advsieve.bm3d.gpu import kernels

INTEGERS = {"members": "*i32", "sizes": "*i32", "jobs": "*i64", "recipes": "*i64"}
BUILDS = [
    (kernels.match_blocks, {"STEP": 3, "RADIUS": 19, "GROUP": 32, "SLOTS": 2048}),
    (kernels.match_blocks, {"STEP": 4, "RADIUS": 7, "GROUP": 16, "SLOTS": 32}),
    (kernels.filter_blocks, {"GROUP": 16, "ROWS": 16, "WIENER": False}),
    (kernels.filter_blocks, {"GROUP": 16, "ROWS": 16, "WIENER": True}),
    (kernels.filter_blocks, {"GROUP": 32, "ROWS": 32, "WIENER": True}),
    (kernels.candidate_ssim, {"CHANNELS": 3, "TAPS": 11, "TILE": 32}),
    (kernels.candidate_ssim, {"CHANNELS": 1, "TAPS": 7, "TILE": 32}),
]

for kernel, constants in BUILDS:
    kinds = {
        name: INTEGERS.get(name, "i32" if kind is int else "*fp32")
        for name, kind in kernel.fn.__annotations__.items()
    }
    signature = {name: "constexpr" if name in constants else kinds[name] for name in kernel.arg_names}
    binary = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    print(kernel.__name__, "shared", binary.metadata.shared, "cubin", len(binary.asm["cubin"]))
