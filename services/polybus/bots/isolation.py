"""What a bot's process is given, and what is kept from it."""

import glob
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Secret, SecretStr

from polybus.bots.messages import Launch
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.config.bots import BotSettings
from polybus.runtime.config.layers import DEFAULT_FILE
from polybus.runtime.log import redact
from polybus.runtime.processes import landlock

USER = "trader"
_INHERITED = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR")
_INHERITED_PREFIXES = ("LC_", "BOT_")
_COMPOSE_KEY_FILES = ("LIVE_KEY_FILE", "RELAYER_KEY_FILE", "PRICES_CREDENTIALS_FILE")


class Isolation:
    def __init__(self, settings: Settings, config_file: Path | None, environment: Mapping[str, str]) -> None:
        self._settings, self._environment = settings, environment
        self._config_file = (config_file or DEFAULT_FILE).absolute()

    def environment(self) -> dict[str, str]:
        """Only variables that are known to be harmless, because a secret can have any name."""
        inherited = {
            name: value
            for name, value in self._environment.items()
            if name in _INHERITED or name.startswith(_INHERITED_PREFIXES)
        }
        return inherited | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}

    def launch(self, name: str, bot: BotSettings) -> Launch:
        nats = self._settings.nats
        return Launch(
            name=name,
            file=str(bot.file),
            params=bot.params,
            servers=[_without_login(url) for url in self._settings.nats_url],
            user=USER,
            password=nats.bot_password.get_secret_value() if nats.bot_password else "",
            tls_ca_file=str(nats.tls_ca_file.absolute()) if nats.tls_ca_file else None,
            heartbeat_secs=self._settings.heartbeat_secs,
        )

    def command_prefix(self) -> list[str]:
        """Raises `ConfigError` if there is a secret that cannot be kept from a bot on this machine."""
        if landlock.is_available():
            return landlock.command_prefix([*self._key_files(), *self._settings_files()])
        has_env_file = self._config_file.with_name(".env").exists()
        if has_env_file or any(path.exists() for path in self._key_files()) or _has_secret(self._settings.model_dump()):
            raise ConfigError(
                "it could read the cluster's keys or passwords. Preventing that needs Landlock, in Linux 5.19 or later"
            )
        return []

    def _key_files(self) -> list[Path]:
        settings, folder = self._settings, self._config_file.parent
        named = [settings.live.key_file, settings.live.relayer_key_file, settings.prices.credentials_file]
        named += [settings.nats.credentials_file, settings.nats.tls_key_file]
        named += [Path(name).expanduser() for name in settings.hidden_from_bots]
        # Compose names these as the host sees them. They are within reach only if they are in the mounted folder.
        on_host = [Path(self._environment[name]) for name in _COMPOSE_KEY_FILES if self._environment.get(name)]
        mounted = [folder.joinpath(*path.parts[start:]) for path in on_host for start in range(len(path.parts))]
        mounted.append(folder / "certs/server-key.pem")
        return [path.absolute() for path in named if path] + [path for path in mounted if path.exists()]

    def _settings_files(self) -> list[Path]:
        """With the copies that editors and people leave beside them, such as `polybus.toml~` and `.env.old`."""
        files = [self._config_file, self._config_file.with_name(".env"), Path(".env").absolute()]
        copies = [copy for file in files for copy in file.parent.glob(f"*{glob.escape(file.name)}*")]
        return [path for path in (*files, *copies) if path.is_file() or not path.exists()]


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _has_secret(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_secret, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_secret, value))
    if isinstance(value, str):
        return redact(value) != value
    return isinstance(value, Secret | SecretStr)
