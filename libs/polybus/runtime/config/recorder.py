"""Settings of the recorder."""

from polybus.runtime.config.section import Section


class RecorderSettings(Section):
    pass
