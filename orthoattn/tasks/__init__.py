"""What to learn: each task joins a network, its data, a loss and its metrics."""

from orthoattn.registry import Table
from orthoattn.tasks.base import Task
from orthoattn.tasks.language_model import LanguageModel
from orthoattn.tasks.translation import Translation

TASKS: Table[type[Task]] = Table(
    "task", {"language_model": LanguageModel, "translation": Translation}
)

__all__ = ["Task"]
