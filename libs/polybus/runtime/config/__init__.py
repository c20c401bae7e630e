"""Settings: their schema, and the layers they are read from."""

from polybus.runtime.config.layers import ConfigError, Loaded, load, load_settings
from polybus.runtime.config.settings import Settings

__all__ = ["ConfigError", "Loaded", "Settings", "load", "load_settings"]
