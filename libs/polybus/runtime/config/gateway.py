"""Settings of the gateway."""

from polybus.runtime.config.section import Section


class GatewaySettings(Section):
    pass
