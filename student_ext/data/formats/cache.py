"""What is worked out from a shard is kept on disk, once, until that shard changes."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock

from ..files import cache_folder, replacing


def cached(shard: Path, kind: str, write: Callable[[IO[bytes]], object]) -> Path:
    """The file of this `kind` that `write` makes for the shard. It replaces any older one."""
    name, stat = hashlib.sha256(os.fsencode(shard.resolve())).hexdigest()[:32], shard.stat()
    path = cache_folder() / "shards" / f"{name}.{kind}"
    record, stamp = Path(f"{path}.stamp"), f"{stat.st_size} {stat.st_mtime_ns}"
    with FileLock(f"{path}.lock"):  # the ranks of a job all come here at once
        if not (path.exists() and record.exists() and record.read_text() == stamp):
            with replacing(path, binary=True) as file:
                write(file)
            record.write_text(stamp)
    return path
