"""Follows the work and the gaps of a GPU whose job has others, through the meetings and between them."""

from __future__ import annotations

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.meetings import Calendar, Meeting
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.rounds import Beat, rounds_in
from clfreq.governor.measure.slack import Slack
from clfreq.governor.measure.timeline import Timeline

CLOCKS_DIFFER_S = 0.02  # between nodes, and in how late their governors wake
AS_AT_STOCK = 0.99  # of the speed there


class Peers:
    def __init__(self, calendar: Calendar, first: Meeting, limit: float, timeline: Timeline) -> None:
        self.calendar, self.limit = calendar, limit
        self._timeline = timeline
        self._meeting = first  # that has not been booked to its end
        self._beats: list[Beat] = []  # of that meeting
        self._present: set[Record] = set()
        self._is_spoilt = False
        self._work_s = 0.0  # since the last gap
        self._slack: Slack | None = None
        self._known: set[Record] = set()  # whose slack that is

    def slack(self, record: Record) -> Slack | None:
        return self._slack if record in self._known else None

    @property
    def _window(self) -> tuple[float, float]:
        """When every rank is as fast as at stock. Their switches take as long as this one's."""
        meeting, timeline = self._meeting, self._timeline
        start_s, end_s = meeting.start_s + timeline.longest_switch_s, meeting.end_s + timeline.switch_s
        return start_s + CLOCKS_DIFFER_S, end_s - CLOCKS_DIFFER_S

    def worked(self, record: Record, setting: Clocks, busy_s: float, until_s: float) -> float:
        """Returns the seconds that the work has lost and the job has not."""
        if self._is_meeting(until_s):
            self._present.add(record)
            self._is_spoilt |= record.speedup(setting) < AS_AT_STOCK
            self._work_s += busy_s
        elif slack := self.slack(record):
            return slack.worked(busy_s, busy_s * record.speedup(setting))
        elif self._slack:
            self._slack.interrupted()
        return 0.0

    def waited(self, record: Record, gap_s: float, until_s: float) -> None:
        if self._is_meeting(until_s):
            self._beats.append(Beat(self._work_s, gap_s, until_s))
            self._work_s = 0.0
        elif slack := self.slack(record):
            slack.waited(gap_s)

    def interrupted(self) -> None:
        """By a pause, or by another job."""
        self._is_spoilt |= bool(self._present)
        if self._slack:
            self._slack.interrupted()

    def _is_meeting(self, at_s: float) -> bool:
        """Concludes one that is over by then."""
        if at_s > self._window[1]:
            self._conclude()
            self._meeting = self.calendar.meeting(at_s + 2 * CLOCKS_DIFFER_S)
            self._beats, self._present, self._is_spoilt, self._work_s = [], set(), False, 0.0
        return at_s >= self._window[0]

    def _conclude(self) -> None:
        rounds = [one for one in rounds_in(self._beats, *self._window) if one.work_s]
        if self._is_spoilt or not rounds:
            return
        if not self._slack or self._present != self._known:
            self._slack, self._known = Slack(self.limit, rounds), self._present
        self._slack.met(rounds, self._meeting.end_s - self._meeting.start_s)
