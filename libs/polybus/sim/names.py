"""Questions about places that do not exist."""

from polybus.sim.listing import TAGS

# The two lengths share no factor, so 119 consecutive places all differ.
_STARTS = (
    *("Ember", "Quill", "Frost", "Lumen", "Zephyr", "Cinder", "Opal", "Nimbus", "Sable", "Gale"),
    *("Umber", "Vesper", "Cobalt", "Juniper", "Onyx", "Saffron", "Tundra"),
)
_ENDS = ("haven", "mere", "wick", "fell", "holm", "reach", "spire")

# One row for each of `TAGS`.
_QUESTIONS = (
    (
        "Will it snow in {} this month?",
        "Will {} have its wettest week on record?",
        "Will fog close the harbour at {} for a whole day?",
    ),
    (
        "Will the {} Observatory find a new comet?",
        "Will the {} lunar rover launch on time?",
        "Will the {} fusion reactor run for an hour?",
    ),
    (
        "Will {} Rovers finish the season unbeaten?",
        "Will the {} Marathon record fall this year?",
        "Will {} Athletic be promoted?",
    ),
    (
        "Will the Bank of {} cut rates at its next meeting?",
        "Will {} Airships go public this year?",
        "Will the {} 50 index close at a record high?",
    ),
)

_CONTESTS = ("Airship Cup", "Glacier Regatta", "Robot Chess League", "Kite Championship", "Lighthouse Relay")

HOSTILE_SLUG = "=a.b *.> <script>alert(1)</script> \x1b[31m"
HOSTILE_QUESTION = '=1+1, "Will" <script>alert(1)</script> [bold]a.b * >\x1b[2J\x1b]0;title\x07\nstay text?'


def place(index: int) -> str:
    return _STARTS[index % len(_STARTS)] + _ENDS[index % len(_ENDS)]


def question(index: int) -> str:
    """A question that suits the tag `TAGS[index % len(TAGS)]`."""
    forms = _QUESTIONS[index % len(TAGS)]
    return forms[index // len(TAGS) % len(forms)].format(place(index))


def contest(index: int) -> str:
    edition = index // len(_CONTESTS)
    return _CONTESTS[index % len(_CONTESTS)] + (f" {edition + 1}" if edition else "")
