"""The options of `pipeline`."""

import dataclasses
from typing import Literal

from shardwise.engines.errors import ConfigError
from shardwise.engines.options import option
from shardwise.engines.tensor_parallel.layers import ComposableOptions

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble"]


@dataclasses.dataclass(kw_only=True)
class PipelineOptions(ComposableOptions):
    balance: list[int] | None = option(None, "How many layers of an nn.Sequential each stage gets.")
    split_points: list[str] | None = option(None, "The names of the modules with which later stages begin.")
    stages: int | None = option(
        None,
        "Ranks in one pipeline. The rest are replicas. From balance or split_points, or all, if null.",
        above=0,
    )
    stages_per_rank: int | None = option(
        None, "Parts of the model on each rank. If null, 2 under interleaved and otherwise 1.", above=0
    )
    chunks: int | None = option(None, "Microbatches in a batch. Twice the stages if null.", above=0)
    schedule: Schedule = option("1f1b", "The order of forward and backward passes.")
    checkpoint: Literal["never", "always", "except_last"] = option(
        "never", "For which microbatches a stage recomputes its activations in backward."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.balance is not None and self.split_points is not None:
            raise ConfigError("Options 'balance' and 'split_points' both say where to split. Give only one.")
        if self.balance is not None and min(self.balance, default=0) < 1:
            raise ConfigError(f"balance={self.balance} leaves a stage empty. Give each at least one layer.")
        if self.rounds > 1 and self.schedule in ("gpipe", "1f1b"):
            raise ConfigError(
                f"Schedule '{self.schedule}' runs one stage on each rank. "
                "Use schedule='interleaved', or remove stages_per_rank."
            )
        given = self.given_parts
        if given is not None and (given % self.rounds or self.stages not in (None, given // self.rounds)):
            ranks = f"{self.stages} ranks" if self.stages else "each rank"
            raise ConfigError(
                f"The model is split in {given}, which does not give {self.rounds} to {ranks}. "
                "Change the split, stages or stages_per_rank."
            )

    def count_stages(self, ranks: int) -> int:
        """How many of `ranks` form one pipeline."""
        return self.stages or (ranks if self.given_parts is None else self.given_parts // self.rounds)

    def count_chunks(self, stages: int) -> int:
        return self.chunks or 2 * stages

    @property
    def rounds(self) -> int:
        """How often a microbatch passes each rank."""
        return self.stages_per_rank or (2 if self.schedule == "interleaved" else 1)

    @property
    def given_parts(self) -> int | None:
        """Into how many parts `balance` or `split_points` cuts the model."""
        if self.balance is not None:
            return len(self.balance)
        return None if self.split_points is None else len(self.split_points) + 1
