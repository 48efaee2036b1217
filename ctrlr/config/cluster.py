"""The options of working on Dask."""

from dataclasses import dataclass

from ctrlr.config.options import Options, integer, option, text
from ctrlr.errors import UsageError


@dataclass(frozen=True)
class ClusterOptions(Options):
    """A model stores none of this."""

    GROUP = "Many machines"

    workers: int | None = option(
        None, integer(1, 256), "Use N Dask worker processes, started on this machine."
    )
    scheduler: str | None = option(
        None, text("ADDRESS"), "Use the Dask cluster there, as in tcp://10.0.0.5:8786."
    )
    shards: int | None = option(
        None, integer(1, 4096), "Cut the data into N parts. Default: one for each worker."
    )

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError("--workers starts a cluster and --scheduler joins one. Give just one.")
        if self.shards is not None and not self.wanted:
            raise UsageError("--shards needs --workers or --scheduler.")

    @property
    def wanted(self) -> bool:
        return self.workers is not None or self.scheduler is not None

    @property
    def flag(self) -> str:
        return "--workers" if self.scheduler is None else "--scheduler"
