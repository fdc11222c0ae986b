"""Training that goes on when ranks are lost or join."""

from rsdist.elastic.loop import run

__all__ = ["run"]
