"""The time of an import."""


class VirtualClock:
    """A `Clock` that shows the time of the frame being handled."""

    def __init__(self) -> None:
        self.at_us = 0

    def now(self) -> float:
        return self.at_us / 1e6

    def wall_us(self) -> int:
        return self.at_us
