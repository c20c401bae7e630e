"""Settings of backtests."""

from pathlib import Path

from pydantic import Field

from polybus.runtime.config.section import Section


class BacktestSettings(Section):
    cache_dir: Path = Field(
        Path("~/.cache/polybus/prepared"), description="Prepared copies of recordings, which you may delete at any time"
    )
    cache_gb: float = Field(5, ge=0, description="Above this, the copies that were used longest ago go; 0 keeps none")
