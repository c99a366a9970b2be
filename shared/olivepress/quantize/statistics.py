"""How much the model's output distribution cares about each weight.

For a small change D of a matrix, the KL divergence is about trace(D' G D H) / 2. H is the covariance of the
matrix's inputs and G that of the gradients at its outputs, each token weighted by the size of the other.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from olivepress.basics.progress import track
from olivepress.quantize import balance, covariance
from olivepress.quantize.matrices import Matrix, ends_in_logits
from olivepress.quantize.options import BlockSize
from olivepress.quantize.program import FloatWeights, Program, Tensors, first_scored, moved, tokens_in
from olivepress.quantize.step_cache import StepCache
from olivepress.runtime.processors import fast_dtype

# Weighting tokens in full lets a few of them decide everything, which fits the samples and little else.
_COLUMN_TEMPERING = 0.75
_ROW_TEMPERING = 0.5
# In a wider matrix, so few tokens tell little of how the columns interact, at a cost that grows with their square.
_WIDEST_COUPLED = 4096
_TOKENS_PER_COUPLED_COLUMN = 3
_PAIRS = ".pairs"
_PRIOR_TOKENS_PER_COLUMN = 0.5
_BLOCKS = get_args(BlockSize)
WHOLE_TENSOR = 0
_NEVER_ZERO = 1e-20


@dataclass
class Sensitivity:
    columns: Tensor
    """H, per token: a matrix, or only its diagonal."""
    rows: Tensor
    """G, with a trace of one: a matrix, or only its diagonal."""
    tokens: int
    """That they were measured on."""
    input_rounding: dict[int, float] = field(default_factory=dict)
    """By block size or WHOLE_TENSOR, the KL that comes from the runtime's rounding of the inputs to 8 bits."""


def read_sensitivity(step_cache: StepCache, matrix: Matrix, index: int) -> list[Sensitivity]:
    """One for each part, summed over the matrix's uses."""
    uses = [step_cache[key] for key in (f"product-{index}", f"lookup-{index}") if key in step_cache]
    parts = []
    for part in range(len(matrix.parts)):
        first, *others = (_with_trace(_read(use, f"columns{part}"), use[f"total{part}"]) for use in uses)
        seen = max(1, round(float(uses[0][f"seen{part}"] * uses[0]["tokens"])))
        span = matrix.parts[part]
        row_factors = None if matrix.row_factors is None else matrix.row_factors[span.start : span.stop]
        rows = covariance.divided(_with_trace(_read(uses[0], f"rows{part}"), 1), row_factors)
        parts.append(Sensitivity(covariance.divided(sum(others, first), matrix.column_factors), rows, seen))
        if matrix.product:
            totals = [float(uses[0][f"total{other}"]) + _NEVER_ZERO for other in range(len(matrix.parts))]
            losses = uses[0]["input_rounding"] * totals[part] / sum(totals)
            parts[-1].input_rounding = dict(zip((*_BLOCKS, WHOLE_TENSOR), losses.tolist(), strict=True))
    return parts


def balance_neurons(step_cache: StepCache, matrices: Sequence[Matrix]) -> dict[str, str]:
    """Once they are measured. Returns the note for the manifest."""
    note = {}
    for reader in balance.gated_pairs(matrices):
        loudness = step_cache[f"product-{matrices.index(reader)}"]["columns0"]
        note[reader.name] = balance.as_text(balance.best_factors(reader.read(step_cache.device), loudness))
    balance.apply(matrices, note, step_cache.device)
    return note


def _stored(sums: Tensors, tokens: int) -> Tensors:
    stored = {name: covariance.diagonal_of(total) / tokens for name, total in sums.items()}
    stored |= {name + _PAIRS: covariance.packed(total) for name, total in sums.items() if total.ndim == 2}
    return stored | {"tokens": torch.tensor(tokens)}


def _read(stored: Tensors, name: str) -> Tensor:
    return covariance.unpacked(stored[name + _PAIRS], stored[name]) if name + _PAIRS in stored else stored[name].clone()


def _with_trace(total: Tensor, trace: Tensor | float) -> Tensor:
    """In place."""
    diagonal = covariance.diagonal_of(total).add_(_NEVER_ZERO)
    return total.div_(diagonal.sum()).mul_(trace + _NEVER_ZERO)


def measure(program: Program, matrices: Sequence[Matrix], batches: Sequence[Tensors], step_cache: StepCache) -> None:
    """Sweep the stages forwards, then backwards. Activations wait on disk, and finished stages are skipped."""
    last = len(program.stages) - 1
    tokens = sum(map(tokens_in, batches))
    balanced = balance.gated_pairs(matrices)
    widest = max(_WIDEST_COUPLED, tokens // _TOKENS_PER_COUPLED_COLUMN)
    sweeps = [(index, False) for index in range(last)] + [(index, True) for index in range(last, -1, -1)]
    todo = [(index, backwards) for index, backwards in sweeps if f"done-{index}-{backwards}" not in step_cache]
    steps = [(index, backwards, batch) for index, backwards in todo for batch in range(len(batches))]
    for index, backwards, batch in track(steps, "Measuring what each weight matters") if steps else ():
        stage = program.stages[index]
        if batch == 0:
            watcher = _Watcher(program.device, fast_dtype(program.device), backwards, widest, balanced)
        inputs = step_cache[f"inputs-{index}-{batch}"] if index else moved(batches[batch], program.device)
        if backwards:
            fisher = partial(_fisher_probe, first=first_scored(batches[batch]))
            probe = partial(fisher if ends_in_logits(program.graph) else _feature_probe, seed=batch)
            gradients = probe if index == last else step_cache[f"gradients-{index + 1}-{batch}"]
            earlier = program.backward(stage, inputs, watcher, gradients)
            if index:
                step_cache[f"gradients-{index}-{batch}"] = earlier
        else:
            with torch.no_grad():
                step_cache[f"inputs-{index + 1}-{batch}"] = program.run(stage, inputs, watcher)
        if batch == len(batches) - 1:
            for (use, matrix), sums in watcher.sums.items():
                if matrix.mixture:
                    _fill_in_rare_experts(matrix, sums)
                step_cache[f"{use}-{matrices.index(matrix)}"] = _stored(sums, tokens)
            step_cache[f"done-{index}-{backwards}"] = {}
            if backwards:
                step_cache.discard(f"inputs-{index}-")
                step_cache.discard(f"gradients-{index + 1}-")


def _fill_in_rare_experts(matrix: Matrix, sums: Tensors) -> None:
    """Each expert's covariance leans on a prior, the more the fewer tokens it saw.

    All experts read the same stream, so their mean is the first matrix's prior. The second reads the expert's own
    neurons, about which the others say nothing: there the prior leads to plain rounding.
    """
    counts = [float(sums[f"seen{expert}"]) for expert in range(len(matrix.parts))]
    own = [_with_trace(sums[f"columns{expert}"], 1) for expert in range(len(counts))]
    if matrix.is_second_of_mixture:
        prior = torch.zeros_like(own[0])
        covariance.diagonal_of(prior).fill_(1 / matrix.columns)
    else:
        prior = sum((count * total for count, total in zip(counts, own, strict=True)), 0 * own[0])
        prior /= sum(counts)
    prior_tokens = _PRIOR_TOKENS_PER_COLUMN * matrix.columns
    for expert, (count, total) in enumerate(zip(counts, own, strict=True)):
        sums[f"columns{expert}"] = total.lerp_(prior, prior_tokens / (prior_tokens + count))


def _fisher_probe(logits: Tensor, seed: int, first: int = 0) -> Tensor:
    """A random gradient whose covariance is the Fisher matrix of the softmax, diag(p) - pp'.

    Random signs give that covariance with less noise than labels sampled from the model do.
    """
    vocabulary = logits.shape[-1]
    flat = logits.reshape(-1, vocabulary)
    noise = torch.randint(2, (vocabulary + len(flat),), generator=torch.Generator().manual_seed(seed))
    signs = (2.0 * noise - 1).to(logits.device).unfold(0, vocabulary, 1)[: len(flat)]
    probe = torch.empty_like(flat)
    for out, rows, row_signs in zip(probe.split(16), flat.split(16), signs.split(16), strict=True):
        p = rows.softmax(-1, dtype=torch.float32)
        shaken = p.sqrt().mul_(row_signs)
        out.copy_(shaken.addcmul_(p, shaken.sum(-1, keepdim=True), value=-1))
    return probe.view_as(logits).index_fill_(-2, torch.arange(first, device=logits.device), 0)


def _feature_probe(features: Tensor, seed: int) -> Tensor:
    signs = torch.randint(2, features.shape, generator=torch.Generator().manual_seed(seed)).to(features) * 2 - 1
    return signs / features.float().norm().clamp(min=_NEVER_ZERO).to(features)


class _Watcher(FloatWeights):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, watching: bool, widest_coupled: int, balanced: Container[Matrix]
    ) -> None:
        super().__init__(device, dtype)
        self.watching = watching
        self.balanced = balanced
        self.widest_coupled = widest_coupled
        self.sums: dict[tuple[str, Matrix], Tensors] = {}

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        if not self.watching:
            return super().multiply(matrix, x)
        x = x.to(self.dtype).view_as(x).requires_grad_()
        y = super().multiply(matrix, x)
        seen = x.detach().flatten(0, -2)
        y.register_hook(partial(self._saw_product, matrix, seen))
        x.register_hook(partial(self._saw_input, matrix, seen))
        return y

    def multiply_routed(self, matrix: Matrix, x: Tensor, counts: list[int]) -> Tensor:
        y = super().multiply_routed(matrix, x, counts)
        if self.watching:
            y.requires_grad_().register_hook(partial(self._saw_experts, matrix, x.detach().to(self.dtype), counts))
        return y

    def look_up(self, matrix: Matrix, ids: Tensor) -> Tensor:
        y = super().look_up(matrix, ids)
        if self.watching:
            y.requires_grad_().register_hook(partial(self._saw_lookup, matrix, ids.flatten()))
        return y

    def _saw_product(self, matrix: Matrix, x: Tensor, gradient: Tensor) -> None:
        input_size = _norms(x)
        for index, part in enumerate(matrix.parts):
            self._saw_part(matrix, index, x, input_size, gradient.flatten(0, -2)[:, part.start : part.stop])

    def _saw_experts(self, matrix: Matrix, x: Tensor, counts: list[int], gradient: Tensor) -> None:
        for index, (tokens, g) in enumerate(zip(x.split(counts), gradient.split(counts), strict=True)):
            self._saw_part(matrix, index, tokens, _norms(tokens), g)

    def _saw_part(self, matrix: Matrix, index: int, x: Tensor, input_size: Tensor, g: Tensor) -> None:
        sums = self.sums.setdefault(("product", matrix), {})
        rows = g.shape[1]
        gradient_size = _norms(g)
        stake = (input_size * gradient_size).clamp(min=_NEVER_ZERO)
        _add(sums, f"total{index}", stake.square().sum())
        _add(sums, f"seen{index}", stake.new_tensor(len(x)))
        self._add_tokens(sums, f"columns{index}", x, gradient_size**_COLUMN_TEMPERING, stake)
        if matrix.is_vocabulary:
            # A few thousand tokens say little about single rows of a vocabulary.
            _add(sums, f"rows{index}", torch.ones(rows, device=x.device))
        else:
            # The neurons of an MLP barely interact, and an expert sees too few tokens to tell how its rows do.
            is_coupled = rows <= 2 * matrix.columns and not matrix.mixture
            self._add_tokens(sums, f"rows{index}", g, input_size * stake ** (_ROW_TEMPERING - 1), stake, is_coupled)

    def _add_tokens(
        self, sums: Tensors, name: str, x: Tensor, weights: Tensor, stakes: Tensor, is_coupled: bool = True
    ) -> None:
        width = x.shape[1]
        if name not in sums:
            shape = (width, width) if is_coupled and width <= self.widest_coupled else (width,)
            sums[name] = torch.zeros(shape, device=x.device)
        covariance.add_tokens(sums[name], x, weights, stakes)

    def _saw_input(self, matrix: Matrix, x: Tensor, gradient: Tensor) -> None:
        sums = self.sums["product", matrix]
        if matrix in self.balanced:
            if "energy" not in sums:
                sums["energy"] = self.dense(matrix).square().sum(0, dtype=torch.float32)
            # The tokens so far tell well enough what the factors will be.
            factors = balance.factors(covariance.diagonal_of(sums["columns0"]), sums["energy"]).to(x.dtype)
            x, gradient = x / factors, gradient * factors
        padding = (0, -x.shape[1] % _BLOCKS[-1])
        peaks = functional.pad(x.abs(), padding).view(-1, _BLOCKS[0]).amax(1).float()
        stakes = functional.pad(gradient.square().view_as(x), padding).view(-1, _BLOCKS[0]).sum(1).float()
        losses = []
        for _ in _BLOCKS:
            losses.append((peaks / 127).square() @ stakes / 24)
            peaks, stakes = torch.maximum(peaks[:-1:2], peaks[1::2]), stakes[:-1:2] + stakes[1::2]
        span = x.amax().clamp(min=0).float() - x.amin().clamp(max=0)
        losses.append((span / 255).square() * gradient.square().sum(dtype=torch.float32) / 24)
        _add(sums, "input_rounding", torch.stack(losses))

    def _saw_lookup(self, matrix: Matrix, ids: Tensor, gradient: Tensor) -> None:
        sums = self.sums.setdefault(("lookup", matrix), {})
        for index, part in enumerate(matrix.parts):
            g = gradient.flatten(0, -2)[(ids >= part.start) & (ids < part.stop)]
            _add(sums, f"total{index}", g.square().sum())
            _add(sums, f"seen{index}", g.new_tensor(len(g)))
            self._add_tokens(sums, f"columns{index}", g, torch.ones_like(g[:, 0]), g[:, 0])
            _add(sums, f"rows{index}", torch.ones(len(part), device=g.device))


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1).float()


def _add(sums: Tensors, name: str, term: Tensor) -> None:
    sums[name] = sums[name].add_(term) if name in sums else term
