"""Where a job writes: its run name, its local folder, and the place that its output must reach."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from profiler.capture.position import Position, agree_on_run
from profiler.capture.schedule import Window
from profiler.config.schema import ProfilerConfig
from profiler.errors import ConfigError, describe
from profiler.ranks import format_ranks, select_ranks
from profiler.store import places
from profiler.store.files import require_writable
from profiler.store.layout import CAPTURE_NAME, RankFiles, default_staging
from profiler.urls import is_url


@dataclass(frozen=True)
class Output:
    position: Position
    run: str
    selected_ranks: str
    save_path: str
    root: Path
    """save_path itself, or the staging folder if that is a URL."""
    staging: Path

    def files(self, window: Window, root: Path | None = None) -> RankFiles:
        name = CAPTURE_NAME.format(run=self.run, step=window.start)
        return RankFiles((root or self.root) / window.subfolder / name, self.position.rank)

    def destination(self, local: Path) -> str | None:
        """Where something must be copied to, if it was written to the staging folder."""
        if local.is_relative_to(self.staging) and str(self.staging) != self.save_path:
            return f"{self.save_path}/{local.relative_to(self.staging)}"
        return None

    def ready_staging(self) -> Path:
        return _ready(self.staging)


def open_output(config: ProfilerConfig, position: Position) -> Output:
    """Raises ConfigError if save_path is unusable. Paths are made absolute, since the job may change folder."""
    save_path = places.absolute(config.static_param.save_path)
    staging = Path(places.absolute(config.staging_path)) if config.staging_path else default_staging(save_path)
    if is_url(save_path):
        _require_reachable(save_path, position.rank)
        root = _ready(staging)
    else:
        root = Path(save_path)
        require_writable(root, "static_param.save_path")
    selected = format_ranks(select_ranks(config.ranks, position.world_size))
    run = agree_on_run(position, root, repr((config.ranks, config.monitor.enable)))
    return Output(position, run, selected, save_path, root, staging)


def _ready(staging: Path) -> Path:
    if staging.parent.is_dir() and os.access(staging.parent, os.W_OK):
        staging.mkdir(mode=0o700, exist_ok=True)
    require_writable(staging, "staging_path")
    return staging


def _require_reachable(url: str, rank: int) -> None:
    probe = f"{url}/.probe-{rank}-{os.urandom(4).hex()}"
    try:
        places.write_bytes(probe, b"")
    except OSError as error:
        raise ConfigError(
            f"static_param.save_path {url!r} cannot be written ({describe(error)}). Check the address and the "
            "credentials."
        ) from None
    with contextlib.suppress(OSError):  # Jobs are often allowed to write but not to delete.
        places.remove(probe)
