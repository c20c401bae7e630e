"""Recordings: their format, and reading them without a broker.

`Recording` opens files and directories. It gives their messages in order, a market's book at any time, or data frames.
"""

from polybus.recording.format import RecordingError, VenueEvent
from polybus.recording.playback import Gap, Message
from polybus.recording.reader import Recording

__all__ = ["Gap", "Message", "Recording", "RecordingError", "VenueEvent"]
