"""Each row times its own matrix."""

from functools import partial

import torch
from torch import Tensor

from jagged import Kernel

from ..peers import tune_gr_for
from ..workloads import DEVICE, DTYPE, Bench, Call, Peer, Row, backward, lengths, random, rows, size


def bmm(workload: str, width: int, back: bool, dtype: torch.dtype = DTYPE) -> Bench:
    counts = lengths(workload)
    jt, longest = rows(counts, width, dtype=dtype, grad=back), int(counts.max())
    dense = random(len(counts), width, width, dtype=dtype, grad=back)
    bias = random(len(counts), width, dtype=dtype, grad=back)
    grad = random(len(jt.values), width, dtype=dtype)

    def timed(forward: Call) -> Call:
        return backward(forward(), (jt.values, dense, bias), grad) if back else forward

    def gr() -> Call:
        from generative_recommenders.ops.triton.triton_jagged import triton_jagged_dense_bmm_add

        tune_gr_for(longest)
        return timed(
            partial(triton_jagged_dense_bmm_add, longest, jt.offsets, jt.values, dense, bias)
        )

    def grouped() -> Call:
        # It takes at most 1,023 groups. Leaving out the last of 1,024 rows is in its favour.
        ends = jt.offsets[1:1024].int()
        call = partial(torch._grouped_mm, jt.values[: int(ends[-1])], dense[:1023], ends)
        return Peer(call, call, lambda: jt.bmm(dense).values[: int(ends[-1])])

    def fbgemm() -> Call:
        import fbgemm_gpu  # noqa: F401

        call = partial(torch.ops.fbgemm.jagged_dense_bmm, jt.values, jt.offsets, dense, longest)
        return Peer(call, lambda: call()[0], lambda: jt.bmm(dense).values)

    def loop() -> Tensor:
        parts = zip(bias, jt.values.split(counts.tolist()), dense, strict=True)
        return torch.cat([torch.addmm(*part) for part in parts])

    peers = {"gr": gr} if DEVICE == "cuda" else {"torch loop": lambda: timed(loop)}
    if not back and workload != "experts":
        peers["fbgemm, no bias"] = fbgemm
    if not back and dtype == torch.bfloat16 and width % 8 == 0 and len(counts) <= 1024:
        peers["torch _grouped_mm, no bias"] = grouped
    by_torch = lambda: jt.bmm(dense, bias, kernel=Kernel.PYTORCH).values  # noqa: E731
    return Bench(
        timed(lambda: jt.bmm(dense, bias).values),
        lambda: timed(by_torch if DEVICE == "cuda" else loop)(),
        3 * size(jt.values) + 2 * size(dense) if back else 2 * size(jt.values) + size(dense),
        flops=(4 if back else 2) * len(jt.values) * width**2 if workload == "experts" else 0,
        peers=peers,
    )


def _name(workload: str, back: bool) -> str:
    return f"bmm {'backward ' * back}{workload}"


ROWS = [
    Row("bmm uniform", partial(bmm, "uniform", 256, False), 260),
    Row("bmm skewed", partial(bmm, "skewed", 256, False), 120),
    Row("bmm backward uniform", partial(bmm, "uniform", 256, True), 500),
    Row("bmm backward skewed", partial(bmm, "skewed", 256, True), 260),
    Row("bmm experts d2048", partial(bmm, "experts", 2048, False)),
    *(
        Row(f"{_name(workload, back)} d{width}", partial(bmm, workload, width, back), suite=suite)
        for suite, workload, width in (
            ("unusual", "uniform", 50),
            ("unusual", "giant", 256),
            ("unusual", "movielens", 256),
            ("unusual", "tiny", 16),
            ("unusual", "short", 64),
            ("cpu", "skewed", 64),
        )
        for back in (False, True)
    ),
    Row("bmm uniform float32", partial(bmm, "uniform", 256, False, torch.float32), suite="unusual"),
]
