"""A file that outlives Redis's data, and so tells a lost ledger from a first start."""

from pathlib import Path

from polybus.runtime.log import Log

log = Log(__name__)


class Marker:
    """Holds the newest revision that this host has seen stored."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "trader-ledger-exists"
        self.problem: str | None = None

    def read(self) -> int:
        """0 if there has been no ledger. A file that cannot be read still shows that there was one."""
        try:
            return int(self.path.read_text())
        except (FileNotFoundError, NotADirectoryError):
            return 0
        except (OSError, ValueError):
            return 1

    def write(self, revision: int) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(f"{revision}\n")
        except OSError as error:
            self.problem = "the trader cannot write to data_dir, so it would take a lost ledger for a first start"
            log.sparingly(self.problem, cause=str(error))
        else:
            self.problem = None
