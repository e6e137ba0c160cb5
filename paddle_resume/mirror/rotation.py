"""Deleting from the store what a kill left, and what the retention rules no longer keep."""

from paddle_resume.core import names
from paddle_resume.log import logger
from paddle_resume.manager.retention import Candidate, Retention
from paddle_resume.mirror.shelf import Shelf, Survey


def clear_leftovers(shelf: Shelf, survey: Survey) -> set[str]:
    cleared = {folder for folder in survey.marked if names.MANIFEST not in survey.folders.get(folder, {})}
    for folder in survey.marked:
        shelf.remove(folder, survey.folders.get(folder, {}) if folder in cleared else {})
    return cleared


def rotate(shelf: Shelf, survey: Survey, retention: Retention) -> None:
    """Damaged checkpoints and other tools' folders neither count nor go."""
    clear_leftovers(shelf, survey)
    sound = [copy for copy in survey.copies if copy.is_sound]
    current = {copy.name: copy for copy in reversed(sound)}
    # A restart that could not see the store may have gone back further than it had to. That must not cost the rest.
    counted = [copy for copy in sound if current[copy.name] is copy and copy.step <= sound[0].step]
    candidates = [Candidate(copy.name, copy.step, copy.manifest.metric if copy.manifest else None) for copy in counted]
    surplus = {each.name for each in retention.surplus(candidates)}
    for copy in reversed(sound):
        if copy.name in surplus or current[copy.name] is not copy:
            shelf.remove(copy.address.name, copy.objects)
            logger.info(f"Deleted {copy.address}, which {'no rule keeps' if copy.name in surplus else 'was replaced'}.")
