"""Says what is about to run, so that a segfault can be attributed to it."""


class CrashReporter:
    """Does nothing. A sandbox passes in a subclass that its parent can read after a crash."""

    def announce(self, text: str) -> None:
        """If the process dies now, the result is `crash`, with this text as its case."""

    def announce_probe(self, label: str) -> bool:
        """Announces an eager call on an input that we made up. A crash in it is no fault.

        Returns False if this call has killed an earlier process, and so must be skipped.
        """
        return True
