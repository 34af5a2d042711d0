"""Writes the run log during a sweep, and decides whether an earlier log can be resumed."""

from pathlib import Path

from vmap_conformance.errors import UsageError
from vmap_conformance.results import run_log
from vmap_conformance.results.atomic import open_stream, require_writable, writing
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Key, Result
from vmap_conformance.results.run_header import CONDITIONS, SELECTION, Header
from vmap_conformance.text import listed


class LogWriter:
    """Nothing is written before `start`, so bad input leaves an earlier log as it was."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path = path
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: its folder does not exist")
        require_writable(path)
        self._stream = open_stream(path)  # kept open: closing a pipe would end its input
        try:
            earlier = None if self._stream else run_log.read_if_begun(path)
        except UsageError as error:
            raise UsageError(f"{error}. Remove the file, or give another to --log") from None
        self._resumed = earlier if options.resume else None
        # `own_ops` is known only once pytest has collected the suite.
        self._require_the_same_run(options.header(), *{*CONDITIONS} - {"own_ops"}, *SELECTION)

    @property
    def kept(self) -> dict[Key, Result]:
        """The results of the resumed log, which are not run again."""
        return dict(self._resumed.results) if self._resumed else {}

    def start(self, header: Header) -> None:
        self._require_the_same_run(header, "own_ops", "selected_ops", "planned")
        self._require_the_same_code(header.code or {})
        if not self._has_streamed(header):
            run_log.start(self._path, header, self.kept.values())

    def append(self, result: Result) -> None:
        if not self._has_streamed(result):
            run_log.append(self._path, result)

    def _has_streamed(self, record: Header | Result) -> bool:
        if self._stream:
            with writing(self._path):
                print(run_log.as_lines(record), end="", file=self._stream, flush=True)
        return self._stream is not None

    def _require_the_same_run(self, header: Header, *names: str) -> None:
        if self._resumed is None:
            return
        earlier = self._resumed.header
        if earlier.format == 1:
            raise self._refusal("format 1 does not say what its run selected")
        if differences := earlier.differences(header, ["shard", *sorted(names)]):
            raise self._refusal(f"it differs from this run in {differences}")

    def _require_the_same_code(self, code: dict[str, str]) -> None:
        if self._resumed is None:
            return
        earlier = self._resumed.header.code
        if earlier is None and code:
            raise self._refusal("it does not record the code that it ran")
        if changed := sorted({name for name, _ in code.items() ^ (earlier or {}).items()}):
            raise self._refusal(f"the code of {listed(changed, at_most=5)} has changed")

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"cannot resume {self._path}: {cause}. Run without --resume")
