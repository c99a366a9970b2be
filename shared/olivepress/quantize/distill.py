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
from olivepress.quantize.program import FloatWeights, Program, Tensors, fast_dtype, joined
from olivepress.quantize.step_cache import StepCache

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
            rows.append(
                dequantize(codes, scales * _factor(part, gain), zeros, part.format, matrix.columns).to(self.dtype)
            )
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
    student, teacher = _Student(rounded, program.device), FloatWeights(program.device, fast_dtype(program.device))
    gains = [gain for own in student.gains.values() for gain in own]
    optimizer = torch.optim.Adam(gains, _LEARNING_RATE, betas=(0.9, 0.98), eps=1e-12)
    key = f"distilled-{key_of([[repr(part.format) for part in parts] for parts in rounded.values()])}"

    def held_back_kl() -> float:
        losses = []
        for window in checking:
            got, want = (
                _forward(program, window, side)[-1][program.output].float().cpu() for side in (student, teacher)
            )
            losses.append(mean_kl(want.numpy(), got.numpy()))
        return sum(losses) / held_back

    before, steps = held_back_kl(), max(1, min(count, 2 * len(training)) // _WINDOWS_PER_STEP)
    student.release()
    for step in track(range(_restore(step_cache, key, gains, optimizer), steps), "Distilling scales"):
        picked = [training[(step * _WINDOWS_PER_STEP + at) % len(training)] for at in range(_WINDOWS_PER_STEP)]
        for batch in joined(picked):
            gradients: Any = partial(_kl_gradient, target=_forward(program, batch, teacher)[-1][program.output])
            inputs = _forward(program, batch, student, stages=len(program.stages) - 1)
            for stage in reversed(program.stages):
                gradients = program.backward(stage, inputs.pop(), student, gradients)
                student.release()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 5, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % _STEPS_BETWEEN_SAVES == 0 or step + 1 == steps:
            state = {f"{at}.{name}": x for at, gain in enumerate(gains) for name, x in optimizer.state[gain].items()}
            step_cache[key] = state | {str(at): gain for at, gain in enumerate(gains)}
    after = held_back_kl()
    if after < before:
        for matrix, parts in rounded.items():
            parts[:] = [
                replace(
                    part, scales=(part.scales * _factor(part, gain.detach()).cpu().numpy()).astype(part.scales.dtype)
                )
                for part, gain in zip(parts, student.gains[matrix], strict=True)
            ]
    return {"steps": steps, "kl_before": round(before, 5), "kl_after": round(after, 5), "kept": after < before}


def _restore(step_cache: StepCache, key: str, gains: list[Tensor], optimizer: torch.optim.Optimizer) -> int:
    """The number of steps that an earlier run finished."""
    if key not in step_cache:
        return 0
    saved = step_cache[key]
    for at, gain in enumerate(gains):
        gain.data.copy_(saved[str(at)])
        optimizer.state[gain] = {name: saved[f"{at}.{name}"].clone() for name in ("step", "exp_avg", "exp_avg_sq")}
        optimizer.state[gain]["step"] = optimizer.state[gain]["step"].cpu()
    return int(saved["0.step"])


@torch.no_grad()
def _forward(program: Program, feeds: Tensors, weights: FloatWeights, stages: int | None = None) -> list[Tensors]:
    """The inputs of each stage, then the results of the last."""
    values = [{name: x.to(program.device) for name, x in feeds.items()}]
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
