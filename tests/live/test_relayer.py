"""The relayer's adapter and the real SDK, against the simulator over HTTP."""

import asyncio
import contextlib
import time
from decimal import Decimal

import pytest
from eth_account import Account
from polymarket import AsyncSecureClient, RelayerApiKey
from polymarket._internal.actions.relayer import calls as sdk_calls
from polymarket._internal.environment import PRODUCTION_CONFIG
from polymarket._internal.wallet import derive_safe_wallet_address

from polybus.polymarket.exchange import Polymarket
from polybus.polymarket.trading import relayer as relayer_module
from polybus.polymarket.trading import sdk
from polybus.polymarket.trading.hosts import venue_hosts
from polybus.polymarket.trading.key import read_relayer_key
from polybus.polymarket.trading.relayer import VALID_SECS, Call, NotSent, Submitted, Unanswered
from polybus.polymarket.trading.relayer_reading import refusal_of
from polybus.polymarket.urls import REAL_URLS
from polybus.runtime.config import ConfigError
from polybus.runtime.log import redact
from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.live.rig import live_values, relayer_key_file
from tests.support.settings import make_settings, venue_urls
from tests.support.waiting import until

QUIET = SimSettings(markets=12, rate=0, v2_every=3, series=(), mining_ms=20, activity_lag_ms=0, wallet_cash=1000)


class Rig:
    def __init__(self, venue, session):
        self.venue, self.session, self.relayer = venue, session, session.relayer
        self.wallet = venue.orders.wallet(session.sdk.wallet)
        markets = list(venue.markets.values())
        self.standard = next(each for each in markets if each.version == "v1" and not each.neg_risk)
        self.v2 = next(each for each in markets if each.version == "v2")
        self.markets = [self.standard, next(each for each in markets if each.neg_risk), self.v2]

    @property
    def posts(self):
        return self.venue.relayer.submissions.total()

    async def submit(self, kind="split", size="10", markets=None, may_send=lambda: True):
        markets = markets or [self.standard]
        calls = [Call(kind, each.id, each.tokens, each.neg_risk, Decimal(size)) for each in markets]
        return await self.relayer.submit(calls, may_send)

    async def mined(self, *arguments):
        submitted = await self.submit(*arguments)
        await until(lambda: not self.venue.relayer.in_flight)
        return await self.relayer.status(submitted.transaction_id)


@pytest.fixture
async def simulated(tmp_path):
    async with serve(QUIET) as simulator:
        yield simulator.venue, live_values(tmp_path) | venue_urls(f"127.0.0.1:{simulator.port}")


@contextlib.asynccontextmanager
async def logged_in(venue, values):
    async with Polymarket().trading_session(make_settings(values)) as session:
        yield Rig(venue, session)


@pytest.fixture
async def rig(simulated):
    async with logged_in(*simulated) as rig:
        yield rig


def signing_key(values):
    return values["live.key_file"].read_text()


async def test_one_transaction_splits_merges_or_redeems_in_every_kind_of_market(rig, monkeypatch):
    monkeypatch.setattr(relayer_module, "ACTIVITY_PAGE", 4)
    tokens = [token for market in rig.markets for token in market.tokens]
    assert (await rig.mined("split", "10.000001", rig.markets)).state == "confirmed"
    merged = await rig.mined("merge", "4", rig.markets)
    balances = await rig.relayer.balances(tokens)
    assert (balances.cash, balances.shares) == (Decimal("981.999997"), dict.fromkeys(tokens, Decimal("6.000001")))
    for market in rig.markets:
        rig.venue.resolve(market.id, 1)
    assert (await rig.mined("redeem", "0", rig.markets)).state == "confirmed"
    assert (rig.wallet.cash, any(rig.wallet.shares.values())) == (1000, False)
    assert (rig.posts, await rig.relayer.nonce()) == (3, 3)
    assert (await rig.submit("redeem", "0", [rig.v2])).reason == "nothing_to_redeem"

    activity = await rig.relayer.activity(0)
    merges = [(each.market, each.size, each.cash, each.hash) for each in activity if each.kind == "merge"]
    assert merges == [(market.id, 4, 4, merged.hash) for market in rig.markets]
    assert sum(each.cash for each in activity if each.kind == "redeem") == Decimal("18.000003")
    assert await rig.relayer.activity(int(time.time()) + 5) == []


@pytest.mark.parametrize(
    ("variant", "outcome", "executed"),
    [
        ("lose_reply", None, 10),
        ("garble", None, 10),
        ("bad_gateway", None, 10),
        ("late", None, 10),
        ("lose_request", None, 0),
        ("server_error", None, 0),
        ("rate_limited", "rate_limited", 0),
        ("busy", "busy", 0),
    ],
)
async def test_a_transaction_is_posted_once_whatever_the_reply(rig, variant, outcome, executed):
    fault = rig.venue.inject("relayer_error", variant=variant, ms=30)
    result = await rig.submit()
    if outcome:
        assert (type(result), result.reason) == (NotSent, outcome) and result.retry_after_secs
    else:
        assert (type(result), result.nonce) == (Unanswered, 0)
        assert VALID_SECS - 5 < result.deadline_s - time.time() <= VALID_SECS
    await until(lambda: rig.venue.chain.totals(rig.wallet)["split"] == executed)
    assert (fault.hits, rig.venue.relayer.in_flight, await rig.relayer.nonce()) == (1, {}, int(bool(executed)))


async def test_the_last_check_comes_after_signing_and_stops_every_byte(rig):
    fault = rig.venue.inject("relayer_read_error", variant="slow", ms=30)
    assert (await rig.submit(may_send=lambda: not fault.hits)).reason == "withdrawn"
    assert (await rig.relayer.nonce(), rig.posts) == (0, 0)


async def test_a_nonce_that_was_used_meanwhile_is_not_signed_again(rig):
    def split_by_hand():
        return bool(rig.venue.split_by_hand(rig.wallet.address, rig.standard.id, "1"))

    assert (await rig.submit(may_send=split_by_hand)).reason == "stale_nonce"
    assert (rig.posts, rig.wallet.cash) == (2, 999)
    assert (await rig.submit()).nonce == 1


@pytest.mark.parametrize(
    ("fault", "reason"), [("relayer_read_error", "unreachable"), ("bad_relayer_key", "unauthorized")]
)
async def test_a_failure_before_acceptance_is_certain(rig, fault, reason):
    rig.venue.inject(fault)
    assert ((await rig.submit()).reason, rig.posts) == (reason, 0)


@pytest.mark.parametrize(("status", "text"), [(400, "context canceled"), (404, "not found"), (503, "wallet busy")])
def test_an_error_in_other_words_proves_nothing(status, text):
    assert refusal_of(status, text, None) is None


async def test_calls_that_cannot_be_encoded_are_not_sent(rig):
    for kind, size in ("split", "0"), ("merge", "-1"), ("split", "0.0000001"), ("merge", "NaN"), ("redeem", "1"):
        assert (await rig.submit(kind, size)).reason == "invalid"
    assert ((await rig.relayer.submit([], lambda: True)).reason, rig.posts) == ("invalid", 0)


async def test_a_transaction_that_fails_says_why(rig):
    assert "exceeds balance" in (await rig.mined("merge")).error
    for variant in "failed", "invalid":
        rig.venue.inject("fail_transaction", variant=variant, count=1)
        status = await rig.mined()
        assert (status.state, status.word) == ("failed", f"STATE_{variant.upper()}")
    assert rig.wallet.cash == 1000


async def test_a_late_transaction_is_pending_and_keeps_the_wallet_busy(rig):
    rig.venue.inject("late_transaction", ms=60_000)
    submitted = await rig.submit()
    assert (await rig.relayer.status(submitted.transaction_id)).state == "pending"
    assert (await rig.submit()).reason == "busy"


@pytest.mark.parametrize(
    ("fault", "variant", "state"),
    [
        ("relayer_row", "blank", None),
        ("relayer_row", "unknown_state", None),
        ("relayer_row", "new_fields", "confirmed"),
    ],
)
async def test_an_odd_reply_keeps_its_id_and_its_state_is_never_guessed(rig, fault, variant, state):
    rig.venue.inject(fault, variant=variant)
    assert ((await rig.mined()).state, rig.wallet.cash) == (state, 990)


async def test_reads_that_fail_give_nothing(rig):
    submitted = await rig.submit()
    assert isinstance(submitted, Submitted) and (await rig.relayer.status("unknown")).state is None
    for variant in "lose_reply", "garble", "bad_gateway":
        for fault in "relayer_read_error", "rpc_error", "activity_error":
            rig.venue.inject(fault, variant=variant)
        assert (await rig.relayer.status(submitted.transaction_id)).state is None
        reads = await asyncio.gather(rig.relayer.nonce(), rig.relayer.balances([]), rig.relayer.activity(0))
        assert reads == [None, None, None]
        rig.venue.heal()
    rig.venue.inject("rpc_error", variant="node_error", after=2)
    assert await rig.relayer.balances(rig.standard.tokens) is None


async def test_a_stale_node_shows_in_the_time_of_its_block(rig):
    rig.venue.inject("stale_rpc")
    before = await rig.relayer.balances([])
    await rig.mined()
    await until(lambda: rig.venue.now_ms > 1000 * (before.block_time_s + 1))
    assert (await rig.relayer.balances([]), before.cash) == (before, 1000)


async def test_a_bad_row_of_activity_costs_only_itself(rig):
    await rig.mined("split", "10", rig.markets)
    rig.venue.inject("activity_row", market=rig.standard.id)
    rig.venue.inject("activity_row", market=rig.v2.id, variant="blank")
    assert [(each.size, each.cash) for each in await rig.relayer.activity(0)] == [(10, 10), (None, 10)]


async def test_the_simulator_takes_no_other_call_and_no_changed_one(rig, monkeypatch):
    approval = sdk_calls.erc20_approval_call(
        token_address=PRODUCTION_CONFIG.collateral_token, spender=rig.session.sdk.signer, amount=1
    )
    with monkeypatch.context() as patch:
        patch.setattr(rig.session.sdk.contracts, "encode", lambda call, shares: [approval])
        assert "function is unknown" in (await rig.submit()).text
    wrong = Call("split", rig.standard.id, rig.standard.tokens, True, Decimal(1))
    assert "not the contract for this market" in (await rig.relayer.submit([wrong], lambda: True)).text
    sign = rig.session.sdk.sign_transaction

    async def sign_and_change(*arguments):
        signed = await sign(*arguments)
        signed.body["depositWalletParams"]["deadline"] = str(signed.deadline_s - 1)
        return signed

    monkeypatch.setattr(rig.session.sdk, "sign_transaction", sign_and_change)
    assert (await rig.submit()).text == "invalid signature"


async def test_the_simulator_serves_the_sdks_own_calls(simulated):
    venue, values = simulated
    market = next(each for each in venue.markets.values() if each.version == "v1" and each.number % 3 == 1)
    key = signing_key(values)
    client = await AsyncSecureClient._create(
        private_key=key,
        environment=sdk.environment(venue_hosts(make_settings(values))),
        api_key=RelayerApiKey(key="throwaway", address=Account.from_key(key).address),
    )
    try:
        await client.split_position(condition_id=market.id, amount=5_000_000)
        await until(lambda: not venue.relayer.in_flight)
        handle = await client.merge_positions(condition_id=market.id, amount="max")
        await until(lambda: not venue.relayer.in_flight)
        await handle.wait()
        assert [each.amount async for each in client.list_activity().iter_items()] == [5, 5]
    finally:
        await client.close()


async def test_without_a_key_or_with_a_wallet_that_pays_gas_nothing_is_sent(simulated):
    venue, values = simulated
    own_address = Account.from_key(signing_key(values)).address
    for change, remedy in ({"live.relayer_key_file": ""}, "API Keys"), ({"live.wallet": own_address}, "Remove"):
        async with logged_in(venue, values | change) as rig:
            result = await rig.submit()
            assert (result.reason, remedy in result.text, rig.posts) == ("unavailable", True, 0)
            assert (await rig.relayer.balances([])).cash == 1000
        [found] = [each for each in await Polymarket().check_trading(make_settings(values | change)) if each.is_warning]
        assert found.fix == result.text


async def test_a_safes_transaction_has_no_deadline(simulated):
    venue, values = simulated
    safe = derive_safe_wallet_address(
        Account.from_key(signing_key(values)).address, PRODUCTION_CONFIG.wallet_derivation
    )
    venue.orders.wallet(safe)
    async with logged_in(venue, values | {"live.wallet": safe}) as rig:
        venue.inject("relayer_error", variant="lose_request")
        result = await rig.submit()
        assert (type(result), result.deadline_s, rig.relayer.has_deadline) == (Unanswered, None, False)


@pytest.mark.parametrize(
    ("fault", "variant", "failed"),
    [
        ("bad_relayer_key", None, "relayer"),
        ("relayer_read_error", None, "relayer"),
        ("rpc_error", "node_error", "rpc"),
        ("no_approval", "converters", "merge approvals"),
    ],
)
async def test_the_checks_name_what_would_stop_a_merge(simulated, fault, variant, failed):
    venue, values = simulated
    venue.inject(fault, variant=variant)
    found = await Polymarket().check_trading(make_settings(values))
    assert [(each.name, each.is_warning) for each in found if each.fix] == [(failed, False)]
    assert not venue.relayer.submissions


def test_the_relayer_key_is_guarded_like_the_signing_key(tmp_path):
    key = "00000000-1111-2222-3333-444444444444"
    path = relayer_key_file(tmp_path, f"{key}\n")
    assert read_relayer_key(path) == key
    assert redact(f"refused {key}") == "refused ***"
    path.chmod(0o640)
    with pytest.raises(ConfigError, match="chmod 600"):
        read_relayer_key(path)
    for text in "0x" + "4d" * 32, "word " * 12:
        with pytest.raises(ConfigError, match="must hold a relayer API key") as error:
            read_relayer_key(relayer_key_file(tmp_path, text))
        assert text[:9] not in str(error.value)
    with pytest.raises(ConfigError, match="looks like the key itself") as error:
        make_settings({"live.relayer_key_file": key})
    assert key not in str(error.value)


def test_the_real_hosts_are_the_sdks():
    """It only compares text, and connects to nothing."""
    real = make_settings({f"exchange_config.connections.{name}": url for name, url in REAL_URLS.items()})
    assert sdk.environment(venue_hosts(real))._config == PRODUCTION_CONFIG
