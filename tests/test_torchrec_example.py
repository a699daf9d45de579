"""examples/train_torchrec.py, in two gloo processes on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


def test_sharded_training_matches_unsharded_also_when_a_rank_has_no_items(tmp_path):
    pytest.importorskip("torchrec.distributed", exc_type=ImportError)
    if not hasattr(torch.ops.fbgemm, "split_embedding_codegen_lookup_sgd_function_cpu"):
        pytest.skip("this FBGEMM has no embedding tables")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples"), *sys.path]),
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
        "OMP_NUM_THREADS": "1",
    }
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    workers = []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                ROOT / "tests/sharded_worker.py",
                str(rank),
                tmp_path / "store",
            ]
            with log.open("w") as file:
                workers.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        codes = [worker.wait(240) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    outputs = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(outputs)
    assert [output.count("_wise matches") for output in outputs] == [3, 3]
    first, last = map(float, re.findall(r"step \d+: loss (\S+)", outputs[0]))
    assert last < first
