"""Throwaway keys, and settings for live orders on the simulator."""

import secrets
import uuid
from pathlib import Path

GUARD = Path(__file__).parent / "loopback"
LIMITS = {
    "live.max_trade_cost": 200,
    "live.max_event_cost": 1000,
    "live.max_total_cost": 2000,
    "live.max_daily_loss": 500,
}


def key_file(folder, text=None, encoding="utf-8"):
    path = folder / "key"
    path.write_text(text or secrets.token_hex(32), encoding)
    path.chmod(0o600)
    return path


def relayer_key_file(folder, text=None):
    path = folder / "relayer-key"
    path.write_text(text or str(uuid.uuid4()))
    path.chmod(0o600)
    return path


def live_values(folder):
    quick = {"live.reconcile_secs": 1, "live.unknown_wait_secs": 1, "live.balance_lag_secs": 1}
    keys = {"live.key_file": key_file(folder), "live.relayer_key_file": relayer_key_file(folder)}
    return {"live.enabled": True, "live.accounts": ["maker"], **keys, **LIMITS, **quick}
