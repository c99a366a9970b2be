"""The options of the search: those of its Olive pass, and the keys of a config file."""

import math
import time
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

if TYPE_CHECKING:
    from olivepress.graph.int8 import DynamicInt8

_ANY_CASE = BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given)
_LISTED = BeforeValidator(lambda given: list(map(str.strip, given.split(","))) if isinstance(given, str) else given)
_DEFAULT_GROWTH = 0.15
Metric = Literal["wer", "cer", "accuracy", "bleu", "rouge", "cosine"]


class SearchLimits(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    max_growth: float | None = Field(None, ge=0, description="The share of bytes that sparing may add.")
    max_nodes_to_exclude: int | None = Field(None, ge=0)
    max_kl: float = Field(0.25, gt=0, description="A result above this fails.")
    enough_kl: float | None = Field(None, ge=0, description="Spare the fewest nodes that reach this.")
    max_seconds: float | None = Field(None, gt=0, description="A search that needs longer stops, and fails.")
    workers: int | None = Field(None, gt=0, description="Processes. By default one for each core.")
    scheduler: str | None = Field(None, description="The address of a Dask scheduler.")

    def limits(self) -> Limits:
        deadline = time.monotonic() + (self.max_seconds or math.inf)
        return Limits(self.max_growth, self.max_nodes_to_exclude, self.max_kl, self.enough_kl or 0, deadline)


class SearchOptions(SearchLimits):
    quant_type: Annotated[Literal["quint8", "qint8"], _ANY_CASE] = Field("quint8", description="Of the weights.")
    per_channel: bool = Field(True, description="A scale for each output, not one for the whole weight.")

    def scheme(self) -> DynamicInt8:
        from olivepress.graph.int8 import DynamicInt8

        return DynamicInt8(self.quant_type == "qint8", self.per_channel)


class SearchConfig(SearchOptions):
    model_dir: str | None = None
    onnx_dir: Path | None = None
    model_reference: Annotated[Literal["safetensors", "pytorch", "onnx-fp32"], _ANY_CASE] = "onnx-fp32"
    fp32_encoder: Path | None = None
    fp32_decoder: Path | None = None
    graph: Path | None = None
    task: Annotated[str | None, _ANY_CASE] = None
    with_past: bool = True
    samples_jsonl: Path
    metrics: Annotated[list[Annotated[Metric, _ANY_CASE]], _LISTED] = []
    primary_metric: Annotated[Metric | None, _ANY_CASE] = None
    enable_subgraph: bool = True
    execution_provider: str = "CPUExecutionProvider"
    candidate_op_types: Annotated[list[str], _LISTED] = ["MatMul", "Gemm", "Gather"]
    search_target: Annotated[Literal["encoder", "decoder", "both"], _ANY_CASE] = "both"
    strategy_stage1: Annotated[Literal["first", "best", "percent"] | None, _ANY_CASE] = None
    target: float = Field(0.5, ge=0, le=1)
    strategy_stage2: Annotated[Literal["relaxed", "strict"] | None, _ANY_CASE] = None
    max_generation_length: int = Field(128, gt=0)
    quant_test_dir: Path | None = None
    resume: bool = True
    multiprocessing: bool = True

    @property
    def is_two_stage(self) -> bool:
        return bool(self.strategy_stage1 or self.strategy_stage2)

    @model_validator(mode="after")
    def _refuse_what_cannot_work(self) -> Self:
        if not (self.model_dir or self.onnx_dir or self.fp32_encoder or self.fp32_decoder or self.graph):
            raise ValueError("name a model with model_dir, onnx_dir, fp32_encoder and fp32_decoder, or graph")
        if self.is_two_stage and (idle := self.model_fields_set & {"max_growth", "enough_kl", "max_seconds", "max_kl"}):
            raise ValueError(f"{min(idle)} has no effect on the two-stage strategies")
        if self.model_reference != "onnx-fp32" and not self.model_dir:
            raise ValueError(f"model_reference {self.model_reference} needs model_dir")
        return self

    def deciding(self) -> dict[str, Any]:
        """The settings that a trial's answer depends on."""
        keys = {"quant_type", "per_channel", "task", "with_past", "enable_subgraph", "execution_provider"}
        return self.model_dump(include=keys | {"max_generation_length"})


@dataclass
class Limits:
    max_growth: float | None = None
    """A share of the lowered model's bytes. None is the default share, and more if max_loss needs it."""
    max_nodes: int | None = None
    max_loss: float = math.inf
    enough: float = 0.0
    """Stop at the fewest units that bring the loss this low."""
    deadline: float = math.inf
    fixed: Container[str] = ()
    """Nodes that may not be spared."""

    def room(self, size: int) -> float:
        """The bytes that sparing may add to a lowered model of this size."""
        return size * (_DEFAULT_GROWTH if self.max_growth is None else self.max_growth)
