"""The catalogue of an exchange, and how its markets are scored."""

from typing import Protocol


class Catalogue(Protocol): ...


class Scorer(Protocol): ...
