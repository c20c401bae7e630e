"""Sends through Apprise, and keeps the URLs out of logs and errors."""

import asyncio
import hashlib
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from pydantic import SecretStr

from polybus.runtime.config import ConfigError
from polybus.runtime.log import add_secret


class Receiver:
    def __init__(self, number: int, secret_url: SecretStr) -> None:
        """Raises `ConfigError` if Apprise cannot use the URL."""
        _silence_libraries()
        import apprise  # it is slow to load, and most clusters have no receiver

        url = secret_url.get_secret_value().strip()
        try:
            plugin = None if len(url.split()) != 1 else apprise.Apprise.instantiate(url)
        except Exception:  # its text may repeat the URL
            plugin = None
        if plugin is None:
            raise ConfigError(
                f"notify.urls: Apprise cannot use URL number {number}."
                " https://github.com/caronc/apprise has the form of each service's URL"
            )
        add_secret(url)
        self.name = f"receiver {number} ({plugin.service_name})"
        self.key = hashlib.sha256(url.encode()).hexdigest()[:16]
        """Stays the same if the URLs are put in another order."""
        self._apprise = apprise.Apprise()
        self._apprise.add(plugin)

    async def send(self, title: str, body: str) -> bool:
        """In a thread of its own, which neither another receiver nor the end of the process waits for."""
        result: Future[bool] = Future()
        result.set_running_or_notify_cancel()
        threading.Thread(target=lambda: result.set_result(self._send(title, body)), daemon=True).start()
        return await asyncio.wrap_future(result)

    def _send(self, title: str, body: str) -> bool:
        from apprise import NotifyFormat

        try:
            return bool(self._apprise.notify(body=body, title=title, body_format=NotifyFormat.TEXT))
        except Exception:  # its text may repeat the URL
            return False


def make_receivers(urls: Sequence[SecretStr]) -> list[Receiver]:
    """One for each distinct URL. Raises `ConfigError`."""
    receivers = [Receiver(number, url) for number, url in enumerate(urls, 1)]
    return list({receiver.key: receiver for receiver in receivers}.values())


def _silence_libraries() -> None:
    """Their warnings hold URLs, or parts of them."""
    for name in "apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib":
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.NullHandler()], False
