"""Tune the scales end to end, so that the quantized model's output distribution follows the float model's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from olivepress.basics.divergence import mean_kl
from olivepress.basics.files import key_of
from olivepress.basics.progress import track
from olivepress.graph.nbits import Blocks
from olivepress.quantize.grid import dequantize
from olivepress.quantize.matrices import Matrix
from olivepress.quantize.program import FloatWeights, Program, Tensors, joined, moved
from olivepress.quantize.step_cache import StepCache
from olivepress.runtime.processors import fast_dtype

_LEARNING_RATE = 5e-4
_WINDOWS_PER_STEP = 2
_STEPS_BETWEEN_SAVES = 10
_HELD_BACK_SHARE = 40


def _factor(part: Blocks, gain: Tensor) -> Tensor:
    """A finer format has smaller errors to correct, so its scales move in smaller steps."""
    extra_bits = part.format.bits - 4 + (4 / part.format.group if part.format.group else 0)
    return 1 + gain * 2**-extra_bits


class _Student(FloatWeights):
    """Codes stay fixed. Each block's scale has a gain to learn."""

    def __init__(self, rounded: dict[Matrix, list[Blocks]], device: torch.device) -> None:
        super().__init__(device, fast_dtype(device))
        self.rounded = rounded
        self.gains = {
            matrix: [torch.zeros(part.scales.shape, device=device, requires_grad=True) for part in parts]
            for matrix, parts in rounded.items()
        }

    def _assemble(self, matrix: Matrix) -> Tensor:
        rows = []
        for part, gain in zip(self.rounded[matrix], self.gains[matrix], strict=True):
            codes, scales, zeros = (torch.from_numpy(x).to(self.device) for x in (part.codes, part.scales, part.zeros))
            tuned = scales * _factor(part, gain)
            rows.append(dequantize(codes, tuned, zeros, part.format, matrix.columns).to(self.dtype))
        return torch.cat(rows)

    def dense(self, matrix: Matrix) -> Tensor:
        """A leaf, so that autograd keeps no copy of the codes for the whole model."""
        if matrix not in self._loaded:
            with torch.no_grad():
                self._loaded[matrix] = self._assemble(matrix).requires_grad_()
        return self._loaded[matrix]

    def release(self) -> None:
        """Hand the weights' gradients on to the gains, and forget the weights."""
        while self._loaded:
            matrix, weight = self._loaded.popitem()
            if weight.grad is not None:
                with torch.enable_grad():
                    self._assemble(matrix).backward(weight.grad)


def distill_scales(
    program: Program, rounded: dict[Matrix, list[Blocks]], windows: Sequence[Tensors], count: int, step_cache: StepCache
) -> dict[str, Any]:
    """Changes `rounded`, unless windows that were held back say that the tuning did not help."""
    held_back = max(1, len(windows) // _HELD_BACK_SHARE)
    training, checking = windows[:-held_back] or windows, windows[-held_back:]
    student = _Student(rounded, program.device)
    teacher = FloatWeights(program.device, student.dtype)
    gains = [gain for matrix_gains in student.gains.values() for gain in matrix_gains]
    optimizer = torch.optim.Adam(gains, _LEARNING_RATE, betas=(0.9, 0.98), eps=1e-12)
    key = f"distilled-{key_of([[repr(part.format) for part in parts] for parts in rounded.values()])}"

    def logits(feeds: Tensors, weights: FloatWeights) -> Tensor:
        return _forward(program, feeds, weights)[-1][program.output]

    def window_kl(window: Tensors) -> float:
        got, want = (logits(window, weights).float().cpu().numpy() for weights in (student, teacher))
        return mean_kl(want, got)

    before = sum(map(window_kl, checking)) / held_back
    student.release()
    steps = max(1, min(count, 2 * len(training)) // _WINDOWS_PER_STEP)
    for step in track(range(_restore(step_cache, key, gains, optimizer), steps), "Distilling scales"):
        picked = [training[(step * _WINDOWS_PER_STEP + offset) % len(training)] for offset in range(_WINDOWS_PER_STEP)]
        for batch in joined(picked):
            gradients: Any = partial(_kl_gradient, target=logits(batch, teacher))
            inputs = _forward(program, batch, student, stages=len(program.stages) - 1)
            for stage in reversed(program.stages):
                gradients = program.backward(stage, inputs.pop(), student, gradients)
                student.release()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 5, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % _STEPS_BETWEEN_SAVES == 0 or step + 1 == steps:
            states = [optimizer.state[gain] for gain in gains]
            saved = {f"{index}.{name}": state[name] for index, state in enumerate(states) for name in state}
            step_cache[key] = saved | {str(index): gain for index, gain in enumerate(gains)}
    after = sum(map(window_kl, checking)) / held_back
    if after < before:
        for matrix, parts in rounded.items():
            for index, (part, gain) in enumerate(zip(parts, student.gains[matrix], strict=True)):
                scales = part.scales * _factor(part, gain.detach()).cpu().numpy()
                parts[index] = replace(part, scales=scales.astype(part.scales.dtype))
    return {"steps": steps, "kl_before": round(before, 5), "kl_after": round(after, 5), "kept": after < before}


def _restore(step_cache: StepCache, key: str, gains: list[Tensor], optimizer: torch.optim.Optimizer) -> int:
    """The number of steps that an earlier run finished."""
    if key not in step_cache:
        return 0
    saved = step_cache[key]
    for index, gain in enumerate(gains):
        gain.data.copy_(saved[str(index)])
        state = {name: saved[f"{index}.{name}"].clone() for name in ("step", "exp_avg", "exp_avg_sq")}
        optimizer.state[gain] = state | {"step": state["step"].cpu()}
    return int(saved["0.step"])


@torch.no_grad()
def _forward(program: Program, feeds: Tensors, weights: FloatWeights, stages: int | None = None) -> list[Tensors]:
    """The inputs of each stage, then the results of the last."""
    values = [moved(feeds, program.device)]
    for stage in program.stages[:stages]:
        values.append(program.run(stage, values[-1], weights))
        if len(program.stages) > 1:
            weights.release()
    return values


def _kl_gradient(logits: Tensor, target: Tensor) -> Tensor:
    gradient = torch.empty_like(logits)
    for out, ours, theirs in zip(*(x.flatten(0, -2).split(16) for x in (gradient, logits, target)), strict=True):
        out.copy_(ours.softmax(-1, dtype=torch.float32).sub_(theirs.softmax(-1, dtype=torch.float32)))
    return gradient
