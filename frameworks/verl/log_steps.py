"""The lengths of prompts and responses that verl prints for each step."""

import re
from collections import deque
from typing import NamedTuple

from ..printouts import Printouts

STEP_LINE = r"step:(\d{1,9}) - "
_MOST_STEPS, _LONGEST_STEP, _LINES_TO_FINISH_A_STEP = 20_000, 2**17, 60
_STATISTICS = ("mean", "max", "clip_ratio")
_STEP = re.compile(STEP_LINE)
_STEP_START = re.compile(r"s(?<![/_]s)tep:\d{1,9} - ")  # as against training/global_step
_LENGTH = re.compile(
    rf"- (?P<metric>(?:prompt|response)_length/(?:{'|'.join(_STATISTICS)})):(?:np\.\w+\()?"
    r"(?P<figure>\d{1,9}(?:\.\d+)?(?:e-\d+)?)(?=(?P<more>\)? - )?)"
)
_LAST_LENGTH = re.compile(r"prompt_length/clip_ratio:\S+ - ")
# These tell the rest of a step's line from other output of the same process.
_METRIC = re.compile(r" - [\w/@.-]{1,200}:(?:\d|np\.)")
_PROSE = re.compile(r"[^ -] [^ -]|  |[%|]")


class Lengths(NamedTuple):
    """One step's prompts or responses. A figure that the log does not show is None."""

    mean_tokens: float | None = None
    max_tokens: float | None = None
    clip_ratio: float | None = None  # the share of them that reached the cap


class Step(NamedTuple):
    """A finished step."""

    number: int
    prompts: Lengths
    responses: Lengths


class LoggedSteps:
    """Collects the steps in a log's lines. It keeps the latest ones, and the most of any."""

    def __init__(self) -> None:
        self._printouts = Printouts("step:", before=r"(?<!\S)", after=r"(?=\d|$|\(| \[)")
        self._process, self._text = "", ""  # of the step whose line may still go on
        self._steps: deque[Step] = deque(maxlen=_MOST_STEPS)
        self._most: dict[str, float] = {}
        self.has_any = False

    def read(self, block: bytes) -> None:
        for piece in self._printouts.pieces(block, _LINES_TO_FINISH_A_STEP):
            if piece.is_first and self._printouts.process != self._process:
                self._add_open_step()
                self._process = self._printouts.process
            elif piece.is_first and self._text.endswith(piece.text):
                continue  # its heading was cut, and came as the rest of the step before
            if piece.is_first or _METRIC.search(piece.text) or not _PROSE.search(piece.text):
                self._text = (self._text + piece.text)[-_LONGEST_STEP:]
                while following := _STEP_START.search(self._text, 1):
                    self._add(self._text[: following.start()])
                    self._text = self._text[following.start() :]
                if _LAST_LENGTH.search(self._text) and "response_length/clip" in self._text:
                    self._printouts.close()
                    self._add_open_step()

    def finish(self) -> tuple[tuple[Step, ...], dict[str, float]]:
        """The steps, and by metric the largest figure of any."""
        self._add_open_step()
        return tuple(self._steps), self._most

    def _add_open_step(self) -> None:
        self._add(self._text)
        self._text = ""

    def _add(self, text: str) -> None:
        if not (start := _STEP.match(text)):
            return
        self.has_any = True
        figures = {
            found["metric"]: float(found["figure"])
            for found in _LENGTH.finditer(text)
            if _is_whole(found)
        }
        if figures:
            prompts, responses = (
                Lengths(*(figures.get(f"{kind}_length/{name}") for name in _STATISTICS))
                for kind in ("prompt", "response")
            )
            self._steps.append(Step(int(start[1]), prompts, responses))
            for metric, figure in figures.items():
                self._most[metric] = max(figure, self._most.get(metric, 0))


def _is_whole(found: re.Match[str]) -> bool:
    """Whether no digit that matters can have been cut off the figure."""
    text, figure = found.string, found["figure"]
    is_last = " - " not in text[found.end() :]
    if found["metric"].endswith("clip_ratio"):
        return float(figure) <= 1 and (bool(found["more"]) or is_last)
    return bool(found["more"]) or "." in figure or (is_last and "." not in text)
