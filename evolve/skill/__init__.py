"""The skill file, which teaches a coding agent to use evolve."""

from collections.abc import Sequence
from pathlib import Path

from evolve.core.errors import UsageError, read_text
from evolve.utils.files import write_atomically

# Where Claude Code looks for a project's skills, and where Codex, Gemini CLI and others do.
DEFAULT_FOLDERS = (Path(".claude/skills"), Path(".agents/skills"))
_SKILL = Path(__file__).with_name("SKILL.md")


def install(folders: Sequence[Path]) -> list[Path]:
    """Write the skill into each folder of skills, and return the files. One that differs is not replaced."""
    text, paths = _SKILL.read_text(encoding="utf-8"), [folder / "evolve" / _SKILL.name for folder in folders]
    for path in paths:
        if path.exists() and read_text(path, "skill file") != text:
            raise UsageError(f"{path} was edited, or is from another release; delete it to install this one")
    for path in paths:
        write_atomically(path, [text])
    return paths
