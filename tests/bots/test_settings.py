"""The `[bots]` sections, what a bot is given of the settings, and which changes can be applied."""

from decimal import Decimal

import msgspec
import pytest

from polybus.bots.isolation import Isolation
from polybus.cli.up.layout import lay_out
from polybus.runtime.config import ConfigError, load
from polybus.runtime.config.changes import applicable_values, changed_keys, is_applicable, with_values
from polybus.runtime.processes import landlock
from tests.live.rig import live_values
from tests.support.settings import environment, make_settings


@pytest.fixture
def read(tmp_path):
    def read(text, environ=None):
        (tmp_path / "polybus.toml").write_text(text)
        return load(tmp_path / "polybus.toml", environ or {})

    return read


def test_a_bots_file_is_relative_to_the_configuration(read, tmp_path):
    bot = read('[bots.x]\nfile = "a/x.py"\nparams = {size = 2, on = true, deep = {list = [1.5]}}').settings.bots["x"]
    assert (bot.file, bot.params) == (tmp_path / "a/x.py", {"size": 2, "on": True, "deep": {"list": [1.5]}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[bots.x]", "bots.x.file: Field required"),
        ('[bots]\nfile = "x.py"', r"as in \[bots.maker\]"),
        ('[bots."../x"]\nfile = "x.py"', "is not a bot's name"),
        ('[bots.x]\nfile = ""', "must name a file"),
        ('[bots.x]\nfile = "x.py"\nparms = {a = 1}', "did you mean bots.x.params"),
    ],
)
def test_a_bad_section_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(text)


def test_named_choices_are_read_in_any_letter_case(read):
    text = """
    profile = "{}"
    exchange = "{}"
    log.level = "{}"
    prices.spot_provider = "{}"
    strategies.enabled = ["{}", "mine:Strategy"]
    """
    names = "local", "polymarket", "debug", "pyth", "pair"
    expected = read(text.format(*names)).settings
    assert expected.connection_pool.num_shards == 1 and expected.strategies.enabled[1] == "mine:Strategy"
    for case in str.upper, str.title:
        assert read(text.format(*map(case, names))).settings == expected


def test_a_bot_gets_the_trader_login_and_no_other_secret():
    values = {"nats_url": "nats://admin:secret@127.0.0.1:9", "nats.password": "secret", "bots.x.file": "x.py"}
    settings = make_settings(values | {"nats.bot_password": "its own"})
    isolation = Isolation(settings, None, environment(values) | {"ANY_TOKEN": "secret", "BOT_KEY": "mine"})
    launch = isolation.launch("x", settings.bots["x"])
    assert (launch.user, launch.password, isolation.environment()["BOT_KEY"]) == ("trader", "its own", "mine")
    assert "secret" not in f"{msgspec.json.encode(launch)}{isolation.environment()}"


@pytest.mark.parametrize("secret", [{"nats.password": "a"}, {"redis_url": "redis://:a@127.0.0.1:9"}])
def test_without_landlock_a_bot_runs_only_where_there_is_no_secret(monkeypatch, tmp_path, secret):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    assert Isolation(make_settings(), tmp_path / "polybus.toml", {}).command_prefix() == []
    with pytest.raises(ConfigError, match="Landlock"):
        Isolation(make_settings(secret), tmp_path / "polybus.toml", {}).command_prefix()


def test_a_live_up_gives_each_service_its_role_and_hides_the_keys_from_bots(tmp_path, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: True)
    variables = environment(live_values(tmp_path) | {"nats_url": "", "redis_url": "", "data_dir": tmp_path})
    layout = lay_out(
        load(environ=variables), demo=False, workers=1, consumers=["trader", "bots", "gateway", "recorder"]
    )
    programs = [program for tier in layout.tiers[1:] for program in tier]
    of = {each.name: load(environ=variables | layout.chosen | each.environment).settings for each in programs}
    assert [name for name, settings in of.items() if settings.nats.user == "polybus"] == ["trader"]
    assert [name for name, settings in of.items() if settings.nats.password == of["trader"].nats.password] == ["trader"]
    assert "no_auth_user" not in layout.files["nats.conf"]
    hidden = Isolation(of["bots"], None, {}).command_prefix()
    assert {str(tmp_path / name) for name in ("key", "up.json", "logins.json", "nats.conf", "redis.conf")} <= {*hidden}


def test_only_limits_budgets_and_bots_are_applied(read):
    running = read("").settings
    edited = read("trader = {max_daily_loss = 5, history = 9}\naccounts.a.budget = 1\nnats.password = 'a'").settings
    applied = with_values(running, applicable_values(edited, "trader"))
    assert changed_keys(running, applied) == ["accounts.a.budget", "trader.max_daily_loss"]
    assert applied.trader.max_daily_loss == Decimal(5)
    waiting = changed_keys(applied, edited)
    assert waiting == ["nats.password", "trader.history"] and not any(map(is_applicable, waiting))


def test_a_live_trader_is_never_left_without_a_limit(tmp_path):
    with pytest.raises(ConfigError, match="enabled needs max_trade_cost"):
        with_values(make_settings(live_values(tmp_path)), applicable_values(make_settings(), "trader"))


def test_the_file_overrides_the_demos_limits_but_not_a_variable(read):
    variables = {"POLYBUS_DEMO_DEFAULTS": '{"trader.max_total_cost": 99}', "POLYBUS_TRADER__MAX_DAILY_LOSS": "3"}
    assert read("", variables).settings.trader.max_total_cost == 99
    loaded = read("trader = {max_total_cost = 7, max_daily_loss = 8}", variables)
    assert (loaded.settings.trader.max_total_cost, loaded.overridden) == (7, ("trader.max_daily_loss",))
