from pyrosome.ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
