from pathlib import Path

import pytest

from polybus.runtime.config import ConfigError, load
from polybus.runtime.config.layers import MAX_FILE_BYTES


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text="", **variables):
        Path("my.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(Path("my.toml"), {f"POLYBUS_{name}": value for name, value in variables.items()})

    return read


def profile_figures(settings):
    limits, pool = settings.exchange_config.market_filter, settings.connection_pool
    sizes = limits.max_markets, limits.max_subscriptions, pool.num_shards, pool.connections_per_shard
    return *sizes, settings.governor.enabled, settings.resources.auto_detect, settings.resources.worker_threads


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        ("", (50, 200, 1, 2, False, False, 2)),
        ('profile = "production"', (500, 2000, 3, 2, True, True, None)),
        ('profile = "custom"', (500, 2000, 3, 2, True, True, None)),
    ],
)
def test_profiles(read, text, figures):
    assert profile_figures(read(text).settings) == figures


def test_the_environment_beats_the_file_which_beats_the_profile(read):
    loaded = read(
        "[exchange_config.market_filter]\nmax_markets = 7\nmin_liquidity = 1",
        EXCHANGE_CONFIG__MARKET_FILTER__MIN_LIQUIDITY="2.5",
        GOVERNOR__ENABLED="",
    )
    limits = loaded.settings.exchange_config.market_filter
    assert (limits.max_markets, limits.min_liquidity, limits.max_subscriptions) == (7, 2.5, 200)
    keys = [f"exchange_config.market_filter.{name}" for name in ("max_markets", "min_liquidity", "max_subscriptions")]
    assert [loaded.origins[key] for key in keys] == [
        "my.toml",
        "POLYBUS_EXCHANGE_CONFIG__MARKET_FILTER__MIN_LIQUIDITY",
        "profile local",
    ]
    assert [loaded.is_set(key) for key in (*keys, "governor.enabled", "nats_url")] == [True, True, False, False, False]


def test_the_environment_can_choose_the_profile(read):
    assert read('profile = "local"', PROFILE="production").settings.connection_pool.num_shards == 3


@pytest.mark.parametrize("given", ["a, b", '["a", "b"]'])
def test_lists_in_the_environment(read, given):
    assert read(FOLLOW__MARKETS=given).settings.follow.markets == ("a", "b")


def test_which_file_is_read(read):
    assert load(environ={}).file is None
    Path("polybus.toml").write_text("heartbeat_secs = 1")
    Path("other.toml").write_text("heartbeat_secs = 2")
    assert load(environ={}).settings.heartbeat_secs == 1
    assert load(environ={"POLYBUS_CONFIG": "other.toml"}).settings.heartbeat_secs == 2
    assert read("heartbeat_secs = 3", CONFIG="other.toml").settings.heartbeat_secs == 3


def test_a_file_saved_on_windows(read):
    assert read(b'\xef\xbb\xbf[follow]\r\nmarkets = ["caf\xc3\xa9"]\r\n').settings.follow.markets == ("café",)


def test_a_path_may_start_at_home(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert read('data_dir = "~/data"').settings.data_dir == Path("/home/me/data")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[governor]\nenbled = true", "governor.enbled (in my.toml): unknown key; did you mean governor.enabled?"),
        ("max_markets = 5", "did you mean exchange_config.market_filter.max_markets?"),
        ("[nonsense]", "nonsense (in my.toml): unknown key"),
        ('profile = "prod"', "profile (in my.toml): Input should be 'local', 'production' or 'custom'"),
        ("heartbeat_secs = -1", "heartbeat_secs (in my.toml): Input should be greater than or equal to 0.5"),
        ("heartbeat_secs = nan", "heartbeat_secs (in my.toml): Input should be a finite number"),
        ("[recorder]\nmax_age_days = true", "recorder.max_age_days (in my.toml): must be a number"),
        ("[http]\nport = 1.5", "http.port (in my.toml): Input should be a valid integer"),
        ('nats_url = "localhost:4222"', "nats_url (in my.toml): must be a URL like nats://host:port"),
        ("nats_url = []", "nats_url (in my.toml): must name at least one server"),
        ('exchange = "kalshi"', "exchange: unknown exchange 'kalshi'"),
        ("governor = true", "governor (in my.toml)"),
        ('profile = "production"\n[exchange_config.dedup]\nenabled = false', "exchange_config.dedup.enabled: false"),
        ("[exchange_config.connections]\nsubscriptions_per_connection = 501", "the venue takes 500"),
        ("[connection_pool]\nnum_shards = 99", "exchange_config.connections.max_connections"),
        ('"\\u001b[2J" = 1', "'\\x1b[2J' (in my.toml): unknown key"),
        ("profile = production", "my.toml is not valid TOML: Invalid value (at line 1, column 11)"),
        ("profile = 'local'".encode("utf-16"), "my.toml is not UTF-8"),
        pytest.param("a = " + "[" * 100_000, "my.toml is not valid TOML", id="deep"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(ConfigError) as raised:
        read(text)
    assert message in str(raised.value)


def test_a_mistake_in_the_environment_names_the_variable(read):
    with pytest.raises(ConfigError, match=r"governor\.enabled \(in POLYBUS_GOVERNOR__ENABLED\): .*valid boolean"):
        read(GOVERNOR__ENABLED="maybe")
    with pytest.raises(ConfigError, match=r"\(in POLYBUS_GOVERNOR_ENABLED\): unknown key; did you mean governor\.en"):
        read(GOVERNOR_ENABLED="false")


def test_every_mistake_is_listed_and_no_secret(read):
    with pytest.raises(ConfigError) as raised:
        read('redis_url = "http://:hunter2@host"\n[nats]\npasword = "hunter2"')
    assert len(str(raised.value).splitlines()) == 2 and "hunter2" not in str(raised.value)


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.toml: No such file"):
        load(tmp_path / "absent.toml", {})
