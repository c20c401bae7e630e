"""A handler that swallows its interruption, once a file tells it to start."""

import time
from pathlib import Path


class Stubborn:
    def on_price_change(self, view, update):
        while Path("hang").exists():
            try:  # noqa: SIM105
                time.sleep(60)
            except:  # noqa: E722
                pass
