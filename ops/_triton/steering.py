"""Empty instructions that steer the compilers. Each is for speed alone."""

import triton
import triton.language as tl


@triton.jit
def pinned(tile: tl.tensor, ON: tl.constexpr) -> tl.tensor:
    """`tile`, which the compiler must finish at this point and no other.

    With a product left in flight around other work, ptxas serialises all of a kernel's products.
    """
    if ON:
        tile = tl.inline_asm_elementwise("", "=f,0", [tile], tl.float32, False, 1)
    return tile


@triton.jit
def opaque(x: tl.tensor, ON: tl.constexpr) -> tl.tensor:
    """`x`, after a barrier. ptxas flattens a branch without one, and so would mask every tile."""
    if ON:
        text: tl.constexpr = "{.reg .pred p; bar.red.or.pred p, 0, 1; selp.b32 $0, $1, 0, p;}"
        x = tl.inline_asm_elementwise(text, "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def late(x: tl.tensor) -> tl.tensor:
    """`x`, from here on. What needs it is then not computed early, and kept in scarce registers."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def varying(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`x`, seeming to change with a loop's `count`, so that what needs it stays in the loop.

    Unlike `late`, it leaves `x` in the registers that a warp shares. `count` must not be negative.
    """
    return x + (count >> 31)


@triton.jit
def narrow(x: tl.tensor, ON: tl.constexpr) -> tl.tensor:
    """`x`, hidden from LLVM, which would count the loop in 64 bits and keep a pointer per load."""
    if ON:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    return x
