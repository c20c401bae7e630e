"""Settings of strategies, user handlers and the trader."""

from polybus.runtime.config.section import Section


class StrategySettings(Section):
    pass


class HandlerSettings(Section):
    pass


class TraderSettings(Section):
    pass
