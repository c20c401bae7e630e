"""Settings of the simulated venue."""

from polybus.runtime.config.section import Section


class SimSettings(Section):
    pass
