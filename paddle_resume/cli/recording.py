"""This module is `paddle-resume verify --record`, which brings a checkpoint's damage note up to date."""

from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.manager.manager import CheckpointManager

# Each outcome has a word for programs, and a sentence for people.
OUTCOMES = {
    "noted": "The damage is recorded, so rotation and prune no longer count this checkpoint.",
    "listed": "No note is needed. Every listing shows this fault, so rotation and prune do not count this checkpoint.",
    "cleared": "Its damage note was removed, so rotation and prune count this checkpoint again.",
    "kept": f"Its {names.DAMAGE_NOTE} stays, since the damage may be in another node's folder. "
    "If all nodes' folders are intact, delete that file.",
    "not noted": f"{names.DAMAGE_NOTE} could NOT be written, so rotation and prune still count this checkpoint. "
    "Run this again with permission to write there.",
    "not cleared": f"{names.DAMAGE_NOTE} could NOT be removed, so rotation and prune still take this checkpoint for "
    "damaged. Run this again with permission to delete there.",
}
FAILURES = ("not noted", "not cleared")


def record(manager: CheckpointManager, info: CheckpointInfo, obstacle: str | None) -> str | None:
    """Note the `obstacle` that a resume would meet, or clear the note if there is none.

    Return a key of `OUTCOMES`, or None if there was nothing to record.
    """
    store = manager.store
    if info.weights_only or info.format is None:
        return None  # No run counts such a folder.
    if info.fault:
        # It may be a copy that is under way, which a note would outlast.
        return "listed"
    if bool(obstacle) == info.damage_noted:
        return "noted" if obstacle else None
    if not obstacle and not store.is_whole(info):
        return "kept"
    # A job may have saved this step again, and the new save must not get the old one's note.
    manager.check_still_there(info)
    store.note_damage(info, DamagedCheckpointError(store.show(obstacle)) if obstacle else None)
    # A store keeps quiet if it cannot write, so only a new listing tells.
    if (now := store.get(info.path.name)) is None or now.damage_noted == info.damage_noted:
        manager.check_still_there(info)
        return "not noted" if obstacle else "not cleared"
    return "noted" if obstacle else "cleared"
