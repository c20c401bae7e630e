"""Coverage-guided fuzzing: `pip install atheris`, then `python -m tests.fuzz frame|gamma|request|recording SECS`."""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["polybus"]):
    from tests.fuzz.targets import TARGETS

target, samples = TARGETS[sys.argv[1]]
corpus = Path(tempfile.mkdtemp(prefix="polybus-fuzz-"))
for number, sample in enumerate(samples()):
    (corpus / str(number)).write_bytes(sample)
logging.disable()
limits = [f"-max_total_time={sys.argv[2]}", "-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}/"]
atheris.Setup([sys.argv[0], *limits, str(corpus)], target)
atheris.Fuzz()
