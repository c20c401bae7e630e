"""Settings of the recorder."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from polybus.runtime.config.section import Names, Section
from polybus.wire.subjects import group_name


def _check_groups(names: tuple[str, ...]) -> tuple[str, ...]:
    if any(group_name(name) != name for name in names):
        raise ValueError("each must be a group as it stands in a subject, such as btc-updown-5m")
    return names


class RecorderSettings(Section):
    directory: Path = Field(Path("recordings"), description="Where the files go; one recorder to a directory")
    groups: Annotated[Names, AfterValidator(_check_groups)] = Field((), description="Only these groups; empty is all")
    venue_events: bool = Field(True, description="Also keep the venue's own bytes, which replay and export do not need")
    rotate_secs: float = Field(3600, ge=1, le=86400, description="A new file is begun after this long")
    rotate_mb: float = Field(128, gt=0, description="A new file is also begun at this size on disk")
    max_age_days: float = Field(0, ge=0, description="Older files are **deleted**; 0 sets no limit")
    max_total_gb: float = Field(
        20,
        ge=0,
        description="Above this, old venue events are **deleted**, then old files; 0 sets no limit",
    )
    min_free_mb: float = Field(200, ge=0, description="Recording pauses, with an alert, when the disk has less free")

    @property
    def retention(self) -> str:
        """What is deleted, in words."""
        rules = [f"after {self.max_age_days:g} days"] if self.max_age_days else []
        rules += [f"oldest first above {self.max_total_gb:g} GB (books last)"] if self.max_total_gb else []
        fate = f"deleted {', and '.join(rules)}" if rules else "never deleted"
        return f"recordings in {self.directory.absolute()} are {fate} (recorder.max_age_days, recorder.max_total_gb)"
