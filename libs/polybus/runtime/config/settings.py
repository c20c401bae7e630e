"""The whole configuration. Defaults are those of the `production` profile."""

import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, FilePath, SecretStr, model_validator

from polybus.runtime.config.adapters import BUILT_IN_EXCHANGES, load_adapter
from polybus.runtime.config.backtest import BacktestSettings
from polybus.runtime.config.bots import BotSettings, check_bots
from polybus.runtime.config.feed import ConnectionSettings, DedupSettings, PoolSettings, WorkerSettings
from polybus.runtime.config.gateway import GatewaySettings
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.config.notify import NotifySettings
from polybus.runtime.config.prices import PriceSettings
from polybus.runtime.config.recorder import RecorderSettings
from polybus.runtime.config.section import Hosts, Names, Section, as_choice, check_url
from polybus.runtime.config.selection import (
    DiscoverySettings,
    FollowSettings,
    GovernorSettings,
    MarketFilter,
    ResourceSettings,
    ScoringSettings,
)
from polybus.runtime.config.sim import SimSettings
from polybus.runtime.config.trading import (
    AccountSettings,
    HandlerSettings,
    StrategySettings,
    TraderSettings,
    check_account_names,
)

PROFILES: dict[str, dict[str, Any]] = {
    "production": {},
    "custom": {},
    "local": {
        "resources": {"auto_detect": False, "worker_threads": 2},
        "governor": {"enabled": False},
        "exchange_config": {"market_filter": {"max_markets": 50, "max_subscriptions": 200}},
        "connection_pool": {"num_shards": 1},
    },
}


def _check_servers(urls: tuple[str, ...]) -> tuple[str, ...]:
    if not urls:
        raise ValueError("must name at least one server")
    return tuple(map(check_url("nats", "tls"), urls))


ExchangeName = Annotated[str, AfterValidator(lambda name: as_choice(name, BUILT_IN_EXCHANGES))]


class NatsSettings(Section):
    user: str | None = Field(None, description="User name; `nats://user:password@host` works too")
    password: SecretStr | None = Field(None, description="That user's password")
    token: SecretStr | None = Field(None, description="A token, instead of a user")
    credentials_file: FilePath | None = Field(None, description="A `.creds` file; needs the `nkeys` extra")
    tls_ca_file: FilePath | None = Field(None, description="The authority that signed the server's certificate")
    tls_cert_file: FilePath | None = Field(None, description="Our certificate, if the server asks for one")
    tls_key_file: FilePath | None = Field(None, description="Its key")
    bot_password: SecretStr | None = Field(None, description="The password of the user `trader`, as which bots log in")


class HttpSettings(Section):
    host: str = Field("127.0.0.1", description="Where each service offers `/metrics`, `/healthz`, `/readyz`, `/stats`")
    port: int = Field(0, ge=0, le=65535, description="0 takes a free port, which is logged")
    allowed_hosts: Hosts = Field((), description="Names with dots that a request's `Host` may have, besides `host`")


class LogSettings(Section):
    level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least that is logged")
    format: Literal["json", "text"] = Field("json", description="One JSON object a line, or text for people")


class ExchangeSettings(Section):
    type: ExchangeName | None = Field(None, description="If set, it must equal `exchange`")
    environment: Literal["mainnet"] = Field("mainnet", description="Polymarket has no usable testnet")
    connections: ConnectionSettings
    dedup: DedupSettings = DedupSettings()
    market_filter: MarketFilter = MarketFilter()
    scoring: ScoringSettings = ScoringSettings()


class Settings(Section):
    profile: Literal["local", "production", "custom"] = Field("local", description="The defaults to start from")
    exchange: ExchangeName = Field(
        "polymarket", description="`polymarket`, or `module:Class` for an adapter of your own"
    )
    nats_url: Annotated[Names, AfterValidator(_check_servers)] = Field(
        ("nats://127.0.0.1:4222",), description="One server, or several as a list or separated by commas"
    )
    redis_url: Annotated[str, AfterValidator(check_url("redis", "rediss", "unix"))] = Field(
        "redis://127.0.0.1:6379", description="A password goes in the URL: `redis://:password@host`"
    )
    heartbeat_secs: float = Field(5, ge=0.5, description="A quiet market repeats its status after half of this")
    data_dir: Path = Field(
        Path("polybus-data"),
        description="Holds the history of fills, bots' files, and the Redis data and logs of `polybus up`",
    )
    hidden_from_bots: Names = Field(
        (), description="Files and folders that bots cannot read, besides polybus's secrets"
    )

    nats: NatsSettings = NatsSettings()
    http: HttpSettings = HttpSettings()
    log: LogSettings = LogSettings()
    follow: FollowSettings = FollowSettings()
    resources: ResourceSettings = ResourceSettings()
    discovery: DiscoverySettings = DiscoverySettings()
    governor: GovernorSettings = GovernorSettings()
    exchange_config: ExchangeSettings
    connection_pool: PoolSettings = PoolSettings()
    worker: WorkerSettings = WorkerSettings()
    prices: PriceSettings = PriceSettings()
    strategies: StrategySettings = StrategySettings()
    handlers: HandlerSettings = HandlerSettings()
    trader: TraderSettings = TraderSettings()
    live: LiveSettings = LiveSettings()
    accounts: Annotated[dict[str, AccountSettings], AfterValidator(check_account_names)] = Field(default_factory=dict)
    bots: Annotated[dict[str, BotSettings], AfterValidator(check_bots)] = Field(default_factory=dict)
    notify: NotifySettings = NotifySettings()
    recorder: RecorderSettings = RecorderSettings()
    backtest: BacktestSettings = BacktestSettings()
    gateway: GatewaySettings = GatewaySettings()
    sim: SimSettings = SimSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        config, legs = self.exchange_config, self.connection_pool.connections_per_shard
        if config.type not in (None, self.exchange):
            raise ValueError(f"exchange_config.type: must equal exchange, which is {self.exchange!r}")
        if not config.dedup.enabled and legs > 1:
            raise ValueError("exchange_config.dedup.enabled: false needs connection_pool.connections_per_shard = 1")
        most = load_adapter(self.exchange).limits.tokens_per_socket
        if config.connections.subscriptions_per_connection > most:
            raise ValueError(f"exchange_config.connections.subscriptions_per_connection: the venue takes {most}")
        if (needed := self.connection_pool.num_shards * legs + 1) > config.connections.max_connections:
            raise ValueError(
                f"exchange_config.connections.max_connections: num_shards, connections_per_shard"
                f" and one replacement need {needed}"
            )
        return self

    @model_validator(mode="after")
    def _live_strategies_run(self) -> Self:
        enabled = self.strategies.enabled
        has_own = any(":" in name for name in enabled)  # the name of such a strategy is known only to its class
        unknown = [name for name in self.live.strategies if name not in enabled]
        if self.live.enabled and unknown and not has_own:
            raise ValueError(f"live.strategies: {unknown[0][:50]!a} is not among strategies.enabled")
        return self

    def nats_options(self, name: str) -> dict[str, Any]:
        """The arguments of `nats.connect` that say where to connect, and as whom."""
        auth = self.nats
        options: dict[str, Any] = {"servers": list(self.nats_url), "name": name, "user": auth.user}
        # The library sends no user without a password, and a server without passwords still gives rights by user.
        no_password = "" if auth.user else None
        options["password"] = auth.password.get_secret_value() if auth.password else no_password
        options["token"] = auth.token and auth.token.get_secret_value()
        options["user_credentials"] = auth.credentials_file and str(auth.credentials_file)
        if auth.tls_ca_file or auth.tls_cert_file or any(url.startswith("tls:") for url in self.nats_url):
            options["tls"] = context = ssl.create_default_context(cafile=auth.tls_ca_file)
            if auth.tls_cert_file:
                context.load_cert_chain(auth.tls_cert_file, auth.tls_key_file)
        return options
