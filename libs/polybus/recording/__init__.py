"""Recordings: their format, and reading them without a broker."""

from polybus.recording.format import RecordingError, VenueEvent
from polybus.recording.playback import Gap, Message
from polybus.recording.reader import Recording

__all__ = ["Gap", "Message", "Recording", "RecordingError", "VenueEvent"]
