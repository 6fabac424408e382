"""Replacing a checkpoint's files in a folder, all at once, and leaving the folder's other files alone.

The new files are written into a hidden draft. If only one differs, or there is no checkpoint yet, they are
just renamed. Otherwise a kill between two renames would leave, say, new weights beside an old config. So each
name first becomes a link through the draft's `current`, which shows the old files. One rename turns `current`
to the new ones, and these then take the links' places.
"""

import errno
import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fluidic_expert_fabric._checkpoints._job import Job, together
from fluidic_expert_fabric._core import CheckpointError, Fabric

_DRAFT = ".fluidic-draft-"
_DRAFT_NAME = re.compile(rf"{re.escape(_DRAFT)}[0-9a-f]{{16}}")


@contextmanager
def replacing(fabric: Fabric, name: str, folder: Path, obsolete: str = "") -> Iterator[tuple[Job, Path]]:
    """Gives an empty directory, whose files move into `folder` if all ranks get through the block. Collective.

    Args:
        obsolete: a pattern for files of the old checkpoint that must go even if no new one has their name.
    """
    with together(fabric, name, f"Nothing was saved to {folder}, because writing failed") as job:
        draft = folder / job.gather(_DRAFT + secrets.token_hex(8))[0]
        try:
            _open_draft(job, draft)
            yield job, draft / "new"
            changes = None
            with job.stage():
                if job.leads:
                    changes = _prepare(draft, obsolete)
        except BaseException:
            # No rank gets past the gather below without this one, so none will publish the draft.
            with suppress(OSError):
                _abandon(draft, job.leads)
            raise
        written, removed = job.gather(changes)[0]
    try:
        _publish(draft, written, removed)
    except OSError as error:
        raise CheckpointError(
            f"The new checkpoint is written, but moving it into {folder} failed: {error}. Save again."
        ) from error


def _open_draft(job: Job, draft: Path) -> None:
    folder = draft.parent
    with job.stage():
        if job.leads:
            if folder.exists() and not folder.is_dir():
                raise CheckpointError(f"{folder} is a file. Pass a folder to save into.")
            folder.mkdir(parents=True, exist_ok=True)
            for leftover in [path for path in folder.iterdir() if _DRAFT_NAME.fullmatch(path.name)]:
                _dissolve(leftover)
            (draft / "new").mkdir(parents=True)
    with job.stage():
        if not draft.is_dir():
            raise CheckpointError(
                f"Rank {job.rank}'s {folder} is not the folder that rank {job.members[0]} is saving to. "
                "Pass the same folder on all ranks, on a file system that they share."
            )


def _prepare(draft: Path, obsolete: str) -> tuple[list[str], list[str]]:
    """The names to write, in order, and those to remove. What the folder shows stays the same."""
    folder, new = draft.parent, draft / "new"
    names = os.listdir(new)
    removed = [name for name in os.listdir(folder) if re.fullmatch(obsolete, name) and name not in names]
    # A folder without its config is no checkpoint, so that goes last.
    written = sorted(
        (name for name in names if not _is_unchanged(folder / name, new / name)),
        key=lambda name: (name in ("config.json", "adapter_config.json"), name),
    )
    for path in [*(new / name for name in written), new]:
        _flush(path)
    changed = written + removed
    if blocked := [name for name in changed if (folder / name).is_dir()]:
        raise CheckpointError(f"{folder / blocked[0]} is a folder, where the checkpoint needs a file. Move it away.")
    if len(changed) > 1 and any((folder / name).exists() for name in names + removed):
        try:
            _link_through(draft, changed)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
            raise CheckpointError(
                f"Several files in {folder} would change. Replacing them safely needs links, which failed there "
                f"({error.strerror}). Save to a new folder."
            ) from error
    return written, removed


def _is_unchanged(old: Path, new: Path) -> bool:
    return new.suffix != ".safetensors" and old.is_file() and filecmp.cmp(old, new, shallow=False)


def _link_through(draft: Path, names: list[str]) -> None:
    folder, old = draft.parent, draft / "old"
    old.mkdir()
    (draft / "current").symlink_to("old")
    (draft / "next").symlink_to("new")
    for name in names:
        if (folder / name).is_symlink():
            (old / name).symlink_to(os.path.realpath(folder / name))
        elif (folder / name).exists():
            os.link(folder / name, old / name)
    _flush(old)
    _flush(draft)
    for name in names:
        (draft / "link").symlink_to(Path(draft.name, "current", name))
        os.rename(draft / "link", folder / name)
    _flush(folder)


def _publish(draft: Path, written: list[str], removed: list[str]) -> None:
    """Every rank takes the same steps, so any survivor completes them. A missing file means another was faster."""
    folder = draft.parent
    with suppress(FileNotFoundError):
        os.rename(draft / "next", draft / "current")
    with suppress(FileNotFoundError):
        _flush(draft)
    for name in written:
        with suppress(FileNotFoundError):
            os.rename(draft / "new" / name, folder / name)
    for name in removed:
        (folder / name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        _flush(folder)
    shutil.rmtree(draft, ignore_errors=True)


def _abandon(draft: Path, leads: bool) -> None:
    # Any rank gives the space back. Only the leader made links, and knows that it has stopped.
    shutil.rmtree(draft / "new", ignore_errors=True)
    if leads:
        _dissolve(draft)


def _dissolve(draft: Path) -> None:
    """Put the files that links into `draft` show in the links' places, and delete the rest of it."""
    for path in list(draft.parent.iterdir()):
        if path.is_symlink() and path.readlink() == Path(draft.name, "current", path.name):
            if os.path.lexists(shown := draft / "current" / path.name):
                os.rename(shown, path)
            else:
                path.unlink()
    _flush(draft.parent)
    shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system that cannot flush a directory
            raise
    finally:
        os.close(file)
