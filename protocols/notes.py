"""The notes that a reader must tell from the others. In JSON each is only its text."""

from .vocabulary import Word


class MeasuredNote(str):
    """A prediction's note that lists what was measured with the same settings."""


class ReplayNote(Word):
    """A rehearsed run's note that it replayed a measurement. Records hold these exact texts."""

    PEAK = "Simulated: replays the published peak of these settings."
    FAILURE = "Simulated: replays the published memory failure of these settings."
