"""Everyday expressions, each of which means for a row what it means for a dense batch of that row.

x and y have items of `[4]`, h of `[2, 4]`; s holds scores, ids integers and m bools. r `[B, 4]`
and t `[B]` have one entry a row. `net` holds modules and weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jagged import JaggedTensor
from jagged.modules import HSTULayer

OPERATORS = """
x + y; 2 - x; x * r; r / (x * x + 1); -x; abs(x); +x; x ** 2; 2 ** x; abs(x) ** r; ids // 3; ids % 3
(t + 20) // (ids + 1); 7 % (ids + 1); ids % (t + 1)
ids == 2; ids != 0; x < y; s <= 0.5; ids > t
t >= ids; t == ids; r < x; 0 < s; m & (s > 0); m | (ids == 1); m ^ (t > 2); (t > 2) & m; ~m; ids & 1
ids >> 1; ids << t; ids // (t + 1); ids - t
x @ net.matrix; x @ net.matrix[:, 0]; h @ net.matrix; s * (ids != 0)
h.unflatten(-1, (2, 2)) @ h.unflatten(-1, (2, 2)); x * s[..., None]; x * x.shape[-1] ** -0.5
x / x.size(2); s * x.dim()
"""
FUNCTIONS = """
torch.relu(x); torch.sigmoid(s); torch.tanh(input=x); torch.exp(x); torch.log1p(abs(x)); F.gelu(x)
F.silu(x); F.softplus(x); F.leaky_relu(x, 0.1); F.logsigmoid(s); F.relu(x); F.elu(x)
torch.special.expit(x); torch.where(m, s, 0.0); torch.where(m, ids, t); torch.where(t > 2, s, -s)
torch.where(m[..., None], x, y); torch.clamp(x, -1, 1); torch.clamp(ids, max=t); torch.maximum(x, r)
torch.minimum(r, x); torch.max(x, y); torch.add(r, x, alpha=2); r.mul(x); torch.lerp(x, y, 0.25)
torch.addcmul(x, y, r); torch.div(ids, 2, rounding_mode="floor"); torch.isnan(x); torch.pow(x, 2)
torch.logical_and(m, s > 0); torch.zeros_like(x); torch.ones_like(ids, dtype=torch.bool)
torch.full_like(s, 3); torch.rand_like(x) < 1; F.linear(x, net.matrix.t()); net.matrix[ids % 4]
torch.matmul(x, net.matrix); F.embedding(ids % 4, net.matrix); F.one_hot(ids, 10)
torch.bucketize(ids, net.edges); torch.isin(ids, net.edges); F.layer_norm(h, [2, 4])
F.rms_norm(x, [4], net.norm.weight)
F.normalize(x, dim=-1); F.cosine_similarity(x, y, dim=-1)
F.cosine_similarity(x, r, dim=2); F.dropout(x, 0.5, training=False); F.glu(net.table(ids))
F.pad(x, (1, 2))
F.mse_loss(x, y, reduction="none"); F.l1_loss(x, y, reduction="none")
F.binary_cross_entropy_with_logits(s, m.float(), reduction="none"); torch.cat([x, y], -1)
torch.cat((h, h), dim=2); torch.stack([s, s * 2], -1); torch.stack([x, y], 2); torch.softmax(x, -1)
F.softmax(h, dim=2); F.log_softmax(x, dim=-1); torch.sum(x, -1); torch.sum(h, (2, 3))
torch.mean(h, dim=2, keepdim=True); torch.max(x, -1).values; torch.min(x, dim=2).indices
torch.argmax(x, -1); torch.logsumexp(x, -1); torch.var(x, -1); torch.any(x > 0, -1)
torch.cumsum(x, -1); torch.linalg.vector_norm(x, dim=-1); torch.unsqueeze(s, -1)
torch.flatten(h, 2); torch.softmax(s, 1); torch.softmax(s, -1); F.softmax(x, dim=1)
"""
MODULES = """
net.linear(x); net.table(ids); net.mlp(net.table(ids)); net.norm(x); net.mlp(x + y).squeeze(-1)
net.loss(s, m.float()); net.act(x)
"""
METHODS = """
ids.float(); s.double(); (s * 3).long(); ids.int(); ids.bool(); m.to(torch.float32); x.bfloat16()
ids.type_as(x); x.exp(); x.sigmoid(); x.abs().sqrt(); x.abs().add(1).log(); x.clamp(min=0)
x.clamp(r, r + 1); s.masked_fill(m, -1.0); x.masked_fill(m[..., None], 0); s.where(m, 0.0)
x.pow(2); x.square(); x.round(); x.sign(); ids.eq(1); m.logical_not(); x.clone(); x.contiguous()
x.nan_to_num(); x.norm(2, -1); x.amax(-1); x.std(-1); x.prod(-1); x.chunk(2, -1)[1]
s.unsqueeze(-1); x.unsqueeze(2); x[..., None].squeeze(3); h.flatten(2); h.flatten(-2, -1)
x.unflatten(-1, (2, 2)); x.matmul(net.matrix); h.transpose(-1, 2)
"""
INDEXING = """
x[..., 0]; x[..., 1:3]; s[..., None]; x[:, :, -1]; h[:, :, 1, ::2]; h[..., 0, :]; x[:, :, None]
x[:, :, [3, 0]]; x[...]; x[:]
"""
WITHIN_ROWS = """
x[:, -2:]; ids[:, 1:-1]; s[:, ::2]; h[:, :2, 0]; torch.cumsum(x, 1); torch.log_softmax(s, -1)
s.softmax(-1); x.softmax(-1); x.sum(-1); x - x.mean(-1, keepdim=True)
"""
GROUPS = {
    "operators": OPERATORS,
    "functions": FUNCTIONS,
    "modules": MODULES,
    "methods": METHODS,
    "indexing": INDEXING,
    "within_rows": WITHIN_ROWS,
}


def parse(group):
    return [text.strip() for text in group.replace("\n", ";").split(";") if text.strip()]


ALL = [text for group in GROUPS.values() for text in parse(group)]

# These have no meaning for a dense batch of one row.
JAGGED_ONLY = parse("""
x[m]; ids[ids > t][:, -2:]; x[m] + y[m]; x[1:]; ids[:-1]; x[::2]; ids[t > 2]; x[t * 0]; ids[::-1]
ids[:, ::-1]; x[t > 2, :1]; torch.sum(x, 1); torch.sum(s, -1); torch.max(x, 1).indices
torch.var(x, 1, keepdim=True); F.mse_loss(x, y, reduction="sum"); x.map(net.linear)
F.cross_entropy(x, ids % 4, reduction="none"); x.concat(r[:, None])[:, -1]
x - x.mean(1, keepdim=True); x * r[:, None]; torch.where(m, s, r[:, :1])
net.bag(ids); x[m].with_values(s[m].values)
""")


def function(text):
    return eval(f"lambda net, x, y, h, s, ids, m, r, t: {text}", {"torch": torch, "F": F, "nn": nn})


class Net(nn.Module):
    def __init__(self, texts=()):
        super().__init__()
        self.functions = {text: function(text) for text in texts}
        self.linear, self.table, self.norm = nn.Linear(4, 3), nn.Embedding(10, 4), nn.RMSNorm(4)
        self.mlp = nn.Sequential(
            nn.LayerNorm(4), nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 1)
        )
        self.loss, self.act = nn.BCEWithLogitsLoss(reduction="none"), nn.PReLU()
        self.bag = nn.EmbeddingBag(10, 3)
        self.matrix = nn.Parameter(torch.randn(4, 3))
        self.register_buffer("edges", torch.tensor([2, 5, 7]))

    def forward(
        self,
        x: JaggedTensor,
        y: JaggedTensor,
        h: JaggedTensor,
        s: JaggedTensor,
        ids: JaggedTensor,
        m: JaggedTensor,
        r: Tensor,
        t: Tensor,
    ):
        return {text: f(self, x, y, h, s, ids, m, r, t) for text, f in self.functions.items()}


def inputs(b):
    """Arguments in the rows of a `harness.Batch`. Only y has offsets of its own."""
    offsets, count = b.offsets(), torch.arange(b.total)
    x, h, s, ids, m = (
        JaggedTensor(values, offsets)
        for values in (
            b.values(4),
            b.values(2, 4),
            b.tensor(b.total),
            count * 7 % 10,
            count % 3 > 0,
        )
    )
    y = JaggedTensor(b.values(4), offsets.clone())
    return x, y, h, s, ids, m, b.tensor(b.size, 4), torch.arange(b.size) * 3 % 7


class Recommend(nn.Module):
    """All of a user's preparation of a batch, a layer, and the best candidates."""

    def __init__(self):
        super().__init__()
        self.item_table, self.action_table = nn.Embedding(10, 16), nn.Embedding(3, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 16))
        self.stack = HSTULayer(16, 2, 8, 8, scale=0.25)

    def forward(
        self,
        items: JaggedTensor,
        actions: JaggedTensor,
        times: JaggedTensor,
        now: Tensor,
        candidates: JaggedTensor,
    ):
        recent = times > now - 30
        items, actions = items[recent][:, -3:], actions[recent][:, -3:]
        x = self.mlp(self.item_table(items)).interleave(self.action_table(actions))
        return self.item_table(candidates).dot(self.stack(x).last()).topk(2)


def request(b):
    count, asked = torch.arange(b.total), b.counts(4)
    parts = (count * 7 % 10, count % 3, count * 17 % 50)
    items, actions, times = (JaggedTensor(values, b.offsets()) for values in parts)
    candidates = JaggedTensor(torch.arange(sum(asked)) * 3 % 10, b.offsets(asked))
    return items, actions, times, 40 + torch.arange(b.size), candidates
