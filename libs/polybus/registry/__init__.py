"""The registry in Redis: candidates, follows and the plan."""

from polybus.registry.connection import connect_redis
from polybus.registry.registry import Registered, Registry

__all__ = ["Registered", "Registry", "connect_redis"]
