"""Plain torch versions of every kernel: slow, and the definition that the tuned ones must meet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from splitserve.engine.batch import Batch, Edits, SamplingBatch
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.engine.sequence import Score
from splitserve.models.kernels import Expert
from splitserve.models.quantised import Quantised, Weight, join_rows
from splitserve.models.spec import ModelSpec

Linear = tuple[Tensor, Tensor | None]
Mixture = tuple[Tensor, dict[int, tuple[Linear, Linear]]]


@dataclass(frozen=True)
class ReferenceStep:
    batch: Batch
    pool: Tensor  # [block, kv_head, layer, 2, token, dim]
    rope: Tensor  # see `rope_table`
    kept: dict[int, Tensor] = field(default_factory=dict)  # by their place in `kept_layers`


@dataclass(frozen=True)
class ReferenceKernels:
    """Computes in float32, whatever the weights and the pool are stored in."""

    spec: ModelSpec
    device: str = "cpu"
    kv_dtype: torch.dtype | None = None  # 8 bits that KV is rounded to on its way into the pool
    ranks: Ranks = ALONE

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32)

    def matrix(self, weight: Weight, bias: Tensor | None) -> Linear:
        weight = weight.widened() if isinstance(weight, Quantised) else weight
        return self.vector(weight), None if bias is None else self.vector(bias)

    def gated_matrix(self, gate: Weight, up: Weight) -> Linear:
        return self.matrix(join_rows([gate, up]), None)

    def experts(self, router: Tensor, own: range, experts: Iterable[Expert]) -> Mixture:
        stored = [(self.gated_matrix(e.gate, e.up), self.matrix(e.down, None)) for e in experts]
        return self.vector(router), dict(zip(own, stored, strict=True))

    def embed(self, table: Linear | None, step: ReferenceStep) -> Tensor:
        ids = step.batch.token_ids.tolist()
        nothing = torch.zeros(len(ids), self.spec.hidden_size, device=self.device)
        return self._summed(table[0][ids] if table else nothing)

    def norm_linear(self, hidden: Tensor, norm: Tensor, matrix: Linear) -> Tensor:
        return F.linear(self.norm(hidden, norm), *matrix)

    def add_linear(self, hidden: Tensor, x: Tensor, matrix: Linear) -> Tensor:
        return hidden + self._summed(F.linear(x, *matrix))

    def norm_gated(self, hidden: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.norm_linear(hidden, norm, gate_up).chunk(2, dim=1)
        return F.silu(gate) * up

    def add_experts(self, hidden: Tensor, norm: Tensor, experts: Mixture) -> Tensor:
        mixture, (router, own) = self.spec.mixture, experts
        assert mixture
        odds = self.norm_linear(hidden, norm, (router, None)).softmax(dim=1)
        shares, picks = odds.topk(mixture.per_token)
        if mixture.is_normalised:
            shares /= shares.sum(dim=1, keepdim=True)
        total = torch.zeros_like(hidden)
        for number, (gate_up, down) in own.items():
            rows, places = torch.where(picks == number)
            output = F.linear(self.norm_gated(hidden[rows], norm, gate_up), *down)
            total[rows] += shares[rows, places, None] * output
        return hidden + self._summed(total)

    def logits(self, hidden: Tensor, norm: Tensor, head: Linear, step: ReferenceStep) -> Tensor:
        return self.norm_linear(hidden[step.batch.sample_rows.tolist()], norm, head)

    def attend(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        layer: int,
        step: ReferenceStep,
    ) -> Tensor:
        spec, batch = self.spec, step.batch
        cache = step.pool[:, :, layer].permute(2, 0, 3, 1, 4)  # [2, block, token, kv_head, dim]
        block_size = cache.shape[2]
        heads = qkv.float().view(len(qkv), -1, spec.head_dim)
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if q_norm is not None and k_norm is not None:
            q, k = self.norm(q, q_norm), self.norm(k, k_norm)
        angles = step.rope[batch.positions.tolist()]
        q, k = _rotate(q, angles), _rotate(k, angles)
        slots = torch.tensor(batch.slots)
        kv = round_kv(torch.stack([k, v]), self.kv_dtype) if self.kv_dtype else torch.stack([k, v])
        cache[:, slots // block_size, slots % block_size] = kv.to(cache.dtype)

        contexts = []
        for s, length in enumerate(batch.context_lens.tolist()):
            queries = q[batch.query_starts[s] : batch.query_starts[s + 1]].transpose(0, 1)
            table = batch.block_tables[batch.table_starts[s] : batch.table_starts[s + 1]].tolist()
            count, window = queries.shape[1], spec.window(layer)
            if window:  # the blocks before the first token's window may have been freed
                freed = max(length - count - window + 1, 0) // block_size
                table, length = table[freed:], length - freed * block_size
            keys, values = cache[:, table].flatten(1, 2)[:, :length].transpose(1, 2).float()
            visible = torch.ones(count, length, device=q.device).tril(length - count).bool()
            if window:
                visible = visible.triu(length - count - window + 1)
            context = F.scaled_dot_product_attention(
                queries, keys, values, visible, enable_gqa=True
            )
            contexts.append(context.transpose(0, 1).flatten(1))
        return torch.cat(contexts)

    def keep(self, hidden: Tensor, place: int, step: ReferenceStep) -> None:
        step.kept[place] = hidden

    def head_inputs(self, target_width: int, step: ReferenceStep) -> tuple[Tensor, Tensor]:
        tokens, widths = len(step.batch.token_ids), (self.spec.hidden_size, target_width)
        own, targets = (torch.zeros(tokens, width, device=self.device) for width in widths)
        if step.batch.head_inputs:
            step.batch.head_inputs.put(own, targets)
        return own, targets

    def norm_pair_linear(
        self, pair: tuple[Tensor, Tensor], norms: tuple[Tensor, Tensor], matrix: Linear
    ) -> Tensor:
        return F.linear(torch.cat(list(map(self.norm, pair, norms)), 1), *matrix)

    def token_ids(self, ids: Tensor) -> Tensor:
        return ids.to(self.device)

    def some_logits(
        self, hidden: Tensor, norm: Tensor, head: Linear, ids: Tensor, step: ReferenceStep
    ) -> Tensor:
        some = self.logits(hidden, norm, head, step)
        return some.new_full((len(some), self.spec.vocab_size), -torch.inf).index_copy(1, ids, some)

    def norm(self, hidden: Tensor, norm: Tensor) -> Tensor:
        return F.rms_norm(hidden, norm.shape, norm, self.spec.norm_eps)

    def _summed(self, part: Tensor) -> Tensor:
        self.ranks.all_reduce(part)
        return part


def round_kv(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's key or value in each head has a scale, which puts its peak at the limit."""
    limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    peaks = heads.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30)
    # On a GPU, torch would multiply by a plain number's reciprocal, which moves exact ties.
    scales = peaks / torch.full_like(peaks, limit)
    scaled = (heads / scales).clamp(-limit, limit)
    return (scaled.to(dtype).float() if dtype.is_floating_point else scaled.round()) * scales


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def gumbel_noise(key: int, vocab_size: int) -> NDArray[np.float64]:
    """Token `i` gets the top 23 bits of SplitMix64's output number `i + 1` from `key`."""
    steps = np.arange(1, vocab_size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = steps + np.uint64(key % 2**64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits >> np.uint64(41)).astype(np.float64) + 0.5) / 2**23
    return np.asarray(-np.log(-np.log(uniform)))


def sample(logits: Tensor, sampling: SamplingBatch) -> list[int]:
    """Edit and mask, divide by the temperature, cut by top k, top p and min p, draw by Gumbel-max.

    A token tied with the last one kept is kept too. Greedy ties go to the lowest id.
    A row whose `peaks` are not finite may give any token of the vocabulary.
    """
    tokens = []
    for i, row in enumerate(_edited(logits, sampling).astype(np.float64)):
        if sampling.temperatures[i] > 0 and np.isfinite(row.max()):
            row = (row - row.max()) / sampling.temperatures[i]
            ranked = np.sort(row)[::-1]
            if 0 < sampling.top_ks[i] < len(row):
                ranked = ranked[ranked >= ranked[sampling.top_ks[i] - 1]]
            if sampling.top_ps[i] < 1:
                mass = np.exp(ranked).cumsum()
                ranked = ranked[: np.searchsorted(mass, sampling.top_ps[i] * mass[-1]) + 1]
            ranked = ranked[np.exp(ranked) >= sampling.min_ps[i]]
            noise = gumbel_noise(int(sampling.noise_keys[i]), len(row))
            row = np.where(row >= ranked[-1], row + noise, -np.inf)
        tokens.append(int(row.argmax()))
    return tokens


def peaks(logits: Tensor, sampling: SamplingBatch) -> NDArray[np.float32]:
    """The argument of `faults_by_sample`."""
    rows = np.stack([logits.float().cpu().numpy(), _edited(logits, sampling)])
    return np.asarray(rows.max(axis=2))


def score(logits: Tensor, sampling: SamplingBatch, tokens: list[int]) -> dict[int, Score]:
    """Scores are the model's own: no edit, mask or temperature enters them."""
    scores = {}
    for i, target, num_top_logprobs in sampling.scored.tolist():
        logprobs = logits[i].double().log_softmax(0)
        values, ids = logprobs.sort(descending=True, stable=True)
        logprob = float(logprobs[tokens[i] if target < 0 else target])
        scores[i] = Score(
            logprob, ids[:num_top_logprobs].tolist(), values[:num_top_logprobs].tolist()
        )
    return scores


def _edited(logits: Tensor, sampling: SamplingBatch) -> NDArray[np.float32]:
    rows = logits.float().cpu().numpy().copy()
    for place, penalty in _entries(sampling.penalties):
        rows[place] = rows[place] / penalty if rows[place] > 0 else rows[place] * penalty
    for place, shift in _entries(sampling.shifts):
        rows[place] += shift
    for i, mask in zip(sampling.masked, sampling.masks, strict=True):
        allowed = np.unpackbits(mask.view(np.uint8), count=rows.shape[1], bitorder="little")
        rows[i, allowed == 0] = -np.inf
    return rows


def _entries(edits: Edits) -> Iterator[tuple[tuple[int, int], np.float32]]:
    for i in range(len(edits.starts) - 1):
        for entry in range(edits.starts[i], edits.starts[i + 1]):
            yield (i, edits.token_ids[entry]), edits.values[entry]
