"""Follow a campaign until nothing is at work on it."""

import time
from collections.abc import Iterator

from ..results.campaign import Campaign
from .activity import current_activity
from .status import Status, StatusReader

_LONGEST_QUEUE_POLL_SECONDS = 30


def follow(campaign: Campaign) -> Iterator[Status]:
    """Yields the status as it changes or not, ending with the final one."""
    reader, began = StatusReader(campaign), time.monotonic()
    activity, next_query = current_activity(campaign), 0.0
    while True:
        before = time.monotonic()
        if (activity.queue is None and not activity.error) or before >= next_query:
            activity = current_activity(campaign)
            # The scheduler is shared: ask less often the longer the campaign lasts.
            next_query = before + min(1 + (before - began) / 30, _LONGEST_QUEUE_POLL_SECONDS)
        status = reader.read(activity)
        yield status
        in_doubt = activity.error and status.summary.untaken_claims and not status.summary.stopped
        if not status.at_work and not in_doubt:
            return
        time.sleep(
            max(min(0.25 + (before - began) / 100, 2), min(10 * (time.monotonic() - before), 30))
        )
