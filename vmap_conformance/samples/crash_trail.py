"""How code that may kill its process says what it is about to run."""


class Trail:
    """Keeps no notes. A sandbox passes in a subclass that its parent can read after a crash."""

    def announce(self, text: str) -> None:
        """If the process dies now, the result names this as its case."""

    def announce_probe(self, label: str) -> bool:
        """Announces an eager call on a made-up input, whose crash is no fault of any transform.

        False means that it has crashed before, and must not be made again.
        """
        return True
