"""The HSTU paper's retrieval model."""

import torch
from torch import Tensor, nn

from jagged import JaggedTensor
from jagged.ops import sampled_softmax_loss, softmax_loss

from ._hstu import HSTULayer
from ._inputs import (
    check_batch,
    check_ids,
    check_integers,
    check_shape,
    check_sizes,
    embed,
    in_rows_of,
    number,
)
from ._objective import LEAST_WEIGHT
from ._stack import HSTUStack

_LEAST_NORM = 1e-6  # What the losses divide by at least, with `normalize=True`


def _unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors, dim=-1, eps=_LEAST_NORM)


class _PaperLayer(HSTULayer):
    """The paper's output projection is an nn.Linear, whose bias does not start at zero."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "in_model"):  # The first draw is the model's, after its tables.
            self.draw_output_bias()

    def draw_output_bias(self) -> None:
        self.in_model = True
        assert self.output_bias is not None
        bound = self.output_weight.shape[0] ** -0.5
        nn.init.uniform_(self.output_bias, -bound, bound)


class NextItemModel(nn.Module):
    """Predict each user's next item from their history. The defaults are the paper's for MovieLens.

    The layers read `dropout(sqrt(dim) * item + position)`. A score is the cosine between a user's
    last state and an item's embedding, from the same table.

    Every method takes `items` and `timestamps`, JaggedTensors of integers with one row a user,
    oldest first, and `request_times [B]`, when the next item is asked for. Item ids lie in
    `[0, num_items)`, and times are in seconds. With Triton no method syncs.

    Args:
        max_len: How many of a user's latest events count. Older ones cost time and change nothing,
            so cut them off with `tail` where you can.
        scale: The constant that multiplies the attention's result.
        num_negatives: How many items `loss` draws, uniformly, for each event. With None it draws
            none, and is the exact loss over the catalogue.
        temperature: The loss divides the scores by this. An `nn.Parameter` is learned.
        shared_negatives: Draw them once for the whole batch, so that thousands cost little.
    """

    shared_negatives = False

    def __init__(
        self,
        num_items: int,
        dim: int = 50,
        *,
        num_layers: int = 2,
        num_heads: int = 1,
        head_dim: int = 50,
        max_len: int = 200,
        scale: float = 1 / 211,
        dropout: float = 0.2,
        num_negatives: int | None = 128,
        temperature: float = 0.05,
        shared_negatives: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(1, num_items=num_items, dim=dim, num_layers=num_layers, head_dim=head_dim)
        check_sizes(1, max_len=max_len, num_negatives=1 if num_negatives is None else num_negatives)
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature}")
        self.num_items, self.dim, self.max_len = int(num_items), int(dim), int(max_len)
        self.num_negatives = None if num_negatives is None else int(num_negatives)
        learned = isinstance(temperature, nn.Parameter)
        self.temperature = temperature if learned else number("temperature", temperature)
        self.shared_negatives = bool(shared_negatives)
        self.item_table = nn.Parameter(torch.empty(num_items, dim))
        self.position_table = nn.Parameter(torch.empty(max_len, dim))
        sizes = (dim, num_heads, head_dim, head_dim)
        self.stack = HSTUStack(
            _PaperLayer(
                *sizes, scale=scale, dropout=dropout, form="paper", max_distance=max_len - 1
            )
            for _ in range(num_layers)
        )
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in torch, submodules keep their weights; each has this method too."""
        nn.init.normal_(self.item_table, std=0.02)
        nn.init.xavier_normal_(self.position_table)
        for layer in self.stack.modules():
            if isinstance(layer, _PaperLayer):
                layer.draw_output_bias()

    def forward(
        self, items: JaggedTensor, timestamps: JaggedTensor, request_times: Tensor
    ) -> Tensor:
        """Every item's score for each user, `[B, num_items]`."""
        return self.encode(items, timestamps, request_times) @ self.item_vectors().t()

    def score(
        self,
        items: JaggedTensor,
        timestamps: JaggedTensor,
        request_times: Tensor,
        candidates: JaggedTensor,
    ) -> JaggedTensor:
        """The scores of each user's own `candidates`, at a cost free of the catalogue's size."""
        users = self.encode(items, timestamps, request_times)
        check_batch("candidates", candidates, items)
        vectors = embed("candidates", candidates, self.item_table)
        return vectors.with_values(_unit(vectors.values)).dot(users)

    def encode(
        self, items: JaggedTensor, timestamps: JaggedTensor, request_times: Tensor
    ) -> Tensor:
        """A unit vector for each user, `[B, dim]`, or zeros for one without events."""
        return _unit(self._states(items, timestamps, request_times).last())

    def item_vectors(self) -> Tensor:
        """A unit vector for each item, `[num_items, dim]`, as a nearest-neighbour index wants."""
        return _unit(self.item_table)

    def loss(
        self,
        items: JaggedTensor,
        timestamps: JaggedTensor,
        request_times: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The mean softmax loss of predicting, after each event, the item of the next.

        `targets [B]` are the items that followed the histories, at `request_times`. `weights [B]`
        weigh each user's events in the mean; give 0 to rows that only pad a batch.
        """
        total, count = self.summed_loss(items, timestamps, request_times, targets, weights)
        return total / count.clamp(min=LEAST_WEIGHT)

    def summed_loss(
        self,
        items: JaggedTensor,
        timestamps: JaggedTensor,
        request_times: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The numerator and the denominator of `loss`, which `Objective` adds up over ranks."""
        states = self._states(items, timestamps, request_times)
        check_ids("targets", targets, self.item_table, items.batch_size)
        losses = self._losses(states.values, items.long().shift(-1, targets).values)
        counted = (items.positions(from_end=True).values < self.max_len).to(losses.dtype)
        if weights is not None:
            check_shape("weights", weights, items.batch_size)
            counted = counted * items.broadcast(weights).values
        return (losses * counted).sum(), counted.sum()

    def _losses(self, states: Tensor, positives: Tensor) -> Tensor:
        inputs, count = (states, self.item_table, positives), self.num_negatives
        if count is None:
            return softmax_loss(*inputs, temperature=self.temperature, normalize=True)
        shape = (count,) if self.shared_negatives else (positives.size(0), count)
        negatives = torch.randint_like(positives.new_empty(shape), self.num_items)
        return sampled_softmax_loss(
            *inputs, negatives, temperature=self.temperature, normalize=True
        )

    def _states(
        self, items: JaggedTensor, timestamps: JaggedTensor, request_times: Tensor
    ) -> JaggedTensor:
        """The layers' output for each event."""
        timestamps = in_rows_of(items, "timestamps", timestamps)
        vectors = embed("items", items, self.item_table).values
        check_integers("timestamps", timestamps.values, vectors, vectors.size(0))
        check_integers("request_times", request_times, vectors, items.batch_size)
        query_times = timestamps.long().shift(-1, request_times)

        # Dropping old events would take a sync. They become a row of their own instead.
        # With each offset twice, its first copy stays, and its second moves to the row's cut.
        twice = items.offsets.repeat_interleave(2)
        parted = JaggedTensor(vectors, torch.maximum(twice[:-1], twice[1:] - self.max_len))
        places = parted.positions().values.clamp(max=self.max_len - 1)
        x = torch.add(self.position_table.index_select(0, places), vectors, alpha=self.dim**0.5)
        states = self.stack(
            parted.with_values(self.dropout(x)), None, timestamps.values, query_times.values
        )
        return items.with_values(states.values)
