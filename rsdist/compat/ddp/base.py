"""A wrapper that an earlier release wrote with `torch.save` looks for its settings here."""

from rsdist.ddp.settings import Settings

__all__ = ["Settings"]
