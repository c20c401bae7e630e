"""A user's handler, so that the metrics of users' code have series."""


class Quiet:
    def on_snapshot(self, *args):
        pass
