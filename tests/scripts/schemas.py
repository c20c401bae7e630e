"""Checks messages against the published AsyncAPI document, not against the types that it was made from."""

import json
import re

from jsonschema import Draft7Validator

from tests.support.cluster import ROOT

DOCUMENT = json.loads((ROOT / "docs/reference/asyncapi.json").read_text())
# Subscribers must accept unknown fields, but we must not send any that the document leaves out.
_STRICT = {name: schema | {"additionalProperties": False} for name, schema in DOCUMENT["components"]["schemas"].items()}
_VALIDATORS = {
    name: Draft7Validator({"$ref": f"#/components/schemas/{name}", "components": {"schemas": _STRICT}})
    for name in _STRICT
}


def channel_of(subject):
    for name, channel in DOCUMENT["channels"].items():
        if channel["address"] and re.fullmatch(re.sub(r"\{\w+}", "[^.]+", channel["address"]), subject):
            return name
    raise AssertionError(f"no channel has the subject {subject}")


def fitting(names, body):
    return [name for name in names if _VALIDATORS[name].is_valid(body)]


def message_name(channel, body):
    """Which of a channel's messages `body` is."""
    names = DOCUMENT["channels"][channel]["messages"].keys() - {"Empty"}
    found = fitting(names, body)
    assert len(found) == 1, (body, {name: [e.message for e in _VALIDATORS[name].iter_errors(body)] for name in names})
    return found[0]
