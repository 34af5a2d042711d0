"""A folder of expect files: finding, reading and updating them."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from vmap_conformance.errors import UsageError
from vmap_conformance.records import expect_file
from vmap_conformance.records.atomic import write_atomically
from vmap_conformance.records.changes import Change, changes_between
from vmap_conformance.records.result import Grid, Verdicts, flattened
from vmap_conformance.records.run_log import Run
from vmap_conformance.records.target import Target

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the files inside the package, a checkout beside it.
SHIPPED = (
    _PACKAGE / "expected" if (_PACKAGE / "expected").is_dir() else _PACKAGE.parent / "expected"
)


@dataclass(frozen=True)
class Store:
    folder: Path
    own_ops: bool | None = False  # None reads the files of any list
    defaults: Path | None = None  # read where `folder` lacks a file; never written

    @classmethod
    def locate(cls, folder: str | Path | None, own_ops: bool = False) -> "Store":
        """The given folder, or else ./expected backed by the files shipped for torch's ops."""
        if folder is None:
            return cls(Path("expected"), own_ops, None if own_ops else SHIPPED)
        if Path(folder).is_file():
            raise UsageError(f"{folder} is a file; give the folder that holds torch-*/")
        return cls(Path(folder), own_ops)

    @classmethod
    def for_reports(cls, folder: str | Path | None) -> "Store":
        """One folder alone, whichever list of ops it records."""
        return cls(cls.locate(folder).shown_folder, own_ops=None)

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *([self.defaults] if self.defaults else [])]

    @property
    def shown_folder(self) -> Path:
        """The first folder that holds any expect file: the one that reports describe."""
        return next((f for f in self.folders if Store(f).targets()), self.folder)

    def targets(self) -> list[Target]:
        names = {
            f"{path.parent.name}/{path.stem}"
            for folder in self.folders
            for path in folder.glob("torch-*/*.txt")
        }
        found = filter(None, map(Target.parse, names))
        return sorted(found, key=lambda t: (t.release, t.device, t.dtype, t.rules))

    def records_own_ops(self) -> bool:
        """Whether the folder's files are of a library's ops. One folder records one list."""
        paths = (self.folder / target.path for target in Store(self.folder).targets())
        return any(expect_file.read(path).own_ops for path in islice(paths, 1))

    def nearest(self, target: Target) -> Target | None:
        """The recorded target that differs from `target` by the fewest torch releases."""

        def distance(other: Target) -> tuple[int, ...]:
            gaps = (abs(a - b) for a, b in zip(other.release, target.release))
            return (*gaps, other.rules != target.rules, other.release > target.release)

        alike = (target, target.stock)
        recorded = [t for t in self.targets() if replace(t, torch=target.torch) in alike]
        return min(recorded, key=distance, default=None)

    def read(self, target: Target) -> Verdicts:
        return flattened(self.grids([target])[target])

    def grids(self, targets: Sequence[Target]) -> dict[Target, Grid]:
        """All verdicts of each target. Those with rules on lie over the stock ones."""
        needed = dict.fromkeys(each for target in targets for each in (target.stock, target))
        files = {target: self._read_file(target) for target in needed}

        def laid_over(stock: Grid, own: Grid) -> Grid:
            return stock | {op: stock.get(op, {}) | row for op, row in own.items()}

        return {t: laid_over(files[t.stock], files[t]) if t.rules else files[t] for t in targets}

    def _read_file(self, target: Target) -> Grid:
        for folder in self.folders:
            if (folder / target.path).exists():
                file = expect_file.read(folder / target.path)
                if self.own_ops in (file.own_ops, None):
                    return file.grid
        return {}

    def require_updatable(self, target: Target) -> None:
        path = self.folder / target.path
        if {"site-packages", "dist-packages"} & set(path.resolve().parts):
            raise UsageError(f"{self.folder} is inside site-packages; give --expected DIR")
        if path.exists() and expect_file.read(path).own_ops != self.own_ops:
            raise UsageError(f"{path} records another list of ops; give --expected DIR")

    def require_writable(self, target: Target) -> None:
        """Lets a sweep fail before its work rather than after."""
        folder = next(p for p in (self.folder / target.path).resolve().parents if p.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"cannot write to {folder}")

    def update(self, run: Run, dry_run: bool = False) -> list[Change]:
        """Records the run's verdicts. After a complete run, also drops ops that no longer exist."""
        # Imported here because it brings in asyncio, and most commands only read.
        from filelock import FileLock

        target, observed, existing_ops = run.header.target, run.verdicts, run.existing_ops
        self.require_updatable(target)
        path = self.folder / target.path
        digest = hashlib.sha256(bytes(self.folder.resolve())).hexdigest()[:16]
        with FileLock(Path(tempfile.gettempdir(), f"vmap-conformance-{digest}.lock"), mode=0o666):
            ops = {key.op for key in observed}
            before = expect_file.respelled(self.read(target), ops)
            after = {
                key: verdict
                for key, verdict in (before | observed).items()
                if existing_ops is None or key.op in existing_ops
            }
            if not dry_run:
                stock = self.read(target.stock) if target.rules else {}
                own = {k: v for k, v in after.items() if not v.same_as(stock.get(k))}
                _write(path, expect_file.render(own, bool(self.own_ops)))
        return changes_between(before, after)


def _write(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() == text.encode():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    write_atomically(path, text)
