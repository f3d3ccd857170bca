"""What to learn: each task joins a network, its data, a loss and its metrics."""

from orthoattn.registry import Table
from orthoattn.tasks.base import Task
from orthoattn.tasks.language_model import LanguageModel

TASKS: Table[type[Task]] = Table("task", {"language_model": LanguageModel})

__all__ = ["Task"]
