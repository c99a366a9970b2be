"""The options of QuantizeWeights, and those of QuantizeGraph and `olivepress quantize`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Windows of 512 tokens, or clips: to measure on, and to distil on.
_WINDOWS = {"quick": (0, 0), "standard": (24, 0), "best": (96, 80)}
BlockSize = Literal[16, 32, 64, 128, 256]


class QuantizeOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    effort: Literal["quick", "standard", "best"] = Field("standard", description="quick does not calibrate.")
    samples: str | None = Field(None, description="What to calibrate on. By default none is needed.")
    max_size: float | None = Field(None, gt=0, description="In MB of graph and weights.")
    other_graphs_size: float = Field(0, ge=0, description="The MB of max_size that other graphs take.")
    headroom: float = Field(0.055, ge=0, description="Without max_size: bytes and time beyond plain 4 bits.")
    enough_kl: float = Field(0, ge=0, description="Headroom is spent only until the estimated KL is this low.")
    bits: list[Literal[4, 8]] = Field([4, 8], min_length=1, description="Of the codes.")
    block_sizes: list[BlockSize] = Field([32, 64, 128, 256], min_length=1)
    symmetric: bool = Field(True, description="Without zero points.")
    helper_codes: bool = Field(True, description="Allow widths between 4 and 8 bits.")
    pad_blocks: bool = Field(True, description="Allow block sizes that do not divide a row.")
    per_channel: bool = Field(False, description="Allow the CPU's fast int8 kernel in an encoder.")
    split_vocabulary: bool = Field(True, description="Allow frequent and rare tokens to differ in format.")
    exclude: list[str] = Field([], description="Weights whose name holds one of these stay in float.")
    calibration_windows: int | None = Field(None, gt=0, description="By default set by effort.")
    distillation_windows: int | None = Field(None, gt=0, description="By default set by effort.")
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _refuse_what_has_no_effect(self) -> Self:
        if self.effort == "quick" and (self.samples or self.calibration_windows):
            raise ValueError("effort quick does not calibrate, so samples or windows would have no effect")
        if self.effort != "best" and self.distillation_windows:
            raise ValueError("distillation_windows has an effect only with effort best")
        if self.max_size and (given := self.model_fields_set & {"headroom", "enough_kl"}):
            raise ValueError(f"give max_size or {max(given)}, not both")
        return self

    @property
    def windows(self) -> tuple[int, int]:
        measured, distilled = _WINDOWS[self.effort]
        return self.calibration_windows or measured, self.distillation_windows or distilled


class GraphOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bits: Literal[2, 4, 8] = Field(4, description="For each weight.")
    block_size: BlockSize = Field(128, description="Weights that share a scale.")
    accuracy_level: Literal[0, 1, 2, 3, 4] | None = Field(None, description="4 lets the runtime compute in int8.")
    quant_format: Literal["QOperator", "QDQ"] = Field("QOperator", description="MatMulNBits, or DequantizeLinear.")
    symmetric: bool = Field(True, description="Without zero points.")
    fold_transposed_weights: bool = Field(True, description="Also quantize weights behind a Transpose.")
    exclude_patterns: list[str] = Field([], description="Nodes whose name holds one of these stay in float.")
    exclude_nodes: list[str] = Field([], description="These stay in float.")
    include_nodes: list[str] = Field([], description="Only these are quantized.")

    @model_validator(mode="after")
    def _refuse_what_cannot_work(self) -> Self:
        if self.quant_format == "QDQ" and self.accuracy_level is not None:
            raise ValueError("accuracy_level is a setting of MatMulNBits, so it has no effect with QDQ")
        if self.quant_format == "QDQ" and self.bits == 2:
            raise ValueError("QDQ takes 4 or 8 bits")
        return self
