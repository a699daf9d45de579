"""One of test_torchrec_example.py's two processes: `sharded_worker.py RANK STORE_FILE`."""

import argparse
import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import logs
import train_torchrec as example
from jagged import JaggedTensor

ITEMS, CPU = 40, torch.device("cpu")
LENGTHS = ([[3, 0, 6], [1, 9, 2]], [[4, 1, 0], [0, 0, 0]], [[0, 0, 0], [2, 0, 1]])


def features(lengths):
    history = JaggedTensor.from_lengths(torch.randint(ITEMS, (sum(lengths),)), lengths)
    return example.make_features(history, torch.randint(ITEMS, history.values.shape), ITEMS)


def compare(rank, sharding):
    """The table's fused SGD, at rate 1, leaves its gradient as the change in its weights."""
    torch.manual_seed(0)
    whole, model = example.Model(ITEMS, "cpu"), example.Model(ITEMS)
    model.stack = copy.deepcopy(whole.stack)
    apply_optimizer_in_backward(torch.optim.SGD, model.embeddings.parameters(), {"lr": 1.0})
    sharded = example.shard(model, sharding, CPU)
    table = whole.embeddings.embeddings["item_table"].weight
    pieces = []
    for piece in sharded.state_dict()["embeddings.embeddings.item_table.weight"].local_shards():
        (row, column), (rows, columns) = piece.metadata.shard_offsets, piece.metadata.shard_sizes
        pieces.append((piece.tensor, (slice(row, row + rows), slice(column, column + columns))))
    held = torch.tensor(sum(weights.numel() for weights, _ in pieces))
    dist.all_reduce(held)
    assert held == table.numel()
    torch.manual_seed(1)  # Each rank drew for its own shards, and must now draw the same batches.
    for lengths in LENGTHS:
        for weights, place in pieces:
            weights.copy_(table.detach()[place])
        whole.zero_grad()
        model.stack.zero_grad()
        batches = [features(rows) for rows in lengths]
        expected = sum(map(whole, batches)) / sum(map(sum, lengths))
        expected.backward()
        torch.testing.assert_close(example.backward(sharded, batches[rank]), expected.detach())
        for ours, theirs in zip(model.stack.parameters(), whole.stack.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)
        for weights, place in pieces:
            change = table.detach()[place] - weights
            torch.testing.assert_close(change, table.grad[place], rtol=1e-4, atol=1e-5)
    print(f"{sharding} matches")


def main(rank, store):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    for sharding in example.SHARDINGS:
        compare(rank, sharding)
    parser = argparse.ArgumentParser()
    logs.add_arguments(parser)
    parser.set_defaults(steps=8, sharding="row_wise")
    example.train(parser.parse_args([]), CPU)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
