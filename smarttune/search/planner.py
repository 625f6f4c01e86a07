"""Planning the searches of one kernel at many shapes.

Compiling a config takes a hundred times as long as timing it at one more shape. So each compilation is chosen for what
it may gain over all shapes, and a shape times only those compiled configs that may win there. A gain is the share of a
shape's best time that a config is expected to save.
"""

import copy
import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smarttune.core.keys import PastSearch
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.compile_model import CompileModel, Observation
from smarttune.search.constants import SearchConstants
from smarttune.search.feasibility import success_probability
from smarttune.search.features import Encoder, Floats, steps_from
from smarttune.search.joint_model import JointModel, expected_gain
from smarttune.search.search import PriorKnowledge, first_points
from smarttune.search.space import Point, Space

# A compiled config is timed at a shape for this gain, and a config is compiled for this sum of gains over the shapes.
WORTH_TIMING = 0.0002
WORTH_COMPILING = 0.008
# The least improvement that counts as progress.
PROGRESS = 0.01
# A shape stays open while any of so many of its nearest is searching, since that may yet find a config for it.
WAITS_FOR = 8
# A shape gets so many compiled configs at a time, and so many may wait for the GPU over all shapes.
BATCH = 4
BACKLOG = 8
# The GPU takes time to change shapes, so a shape's claim to a new config grows by this for each trial that it awaits.
STICKINESS = 0.5
# No config is compiled for a shape's gains if they lack so many of its own results, or so many of all shapes.
OWN_LAG = 2
LAG = 30
# One prediction in so many covers all configs. The others cover those that had this share of `WORTH_TIMING`.
FULL_EVERY = 4
CANDIDATE_SHARE = 0.1
# So many configs of the initial design vote on the output at every shape.
VOTERS = 6
# What is left of a config's gain once it has failed at the nearest shape that tried it.
AFTER_FAILURE = 0.05
# A space of more configs is planned on so many random ones, and on so many mutations of each config that leads.
MAX_ROWS = 5000
FIRST_CONFIGS = 2000
MUTATIONS = 40


@dataclass(eq=False)
class _Binaries:
    """What is known of the binaries of one specialisation. A config is a row of the planner's table."""

    built: set[int] = field(default_factory=set)
    # Those that cannot be built, or take too long.
    lost: set[int] = field(default_factory=set)
    # Those whose first trial, at an open shape, has not ended.
    coming: set[int] = field(default_factory=set)
    # Each config's gain over the shapes, or None if it has to be added up again.
    gains: Floats | None = None


@dataclass(eq=False)
class Shape:
    """What the planner keeps of one shape."""

    number: int
    binaries: _Binaries
    # The configs that it has been given, those of them that have no result yet, and those that have failed.
    tried: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    voters: set[int] = field(default_factory=set)
    voters_wanted: int = VOTERS
    # Its results since the last that made progress, and the time to beat.
    fruitless: int = 0
    to_beat: float = math.inf
    # How much of the initial design it has gone through.
    designed: int = 0
    # Each config's gain, as of so many results over all shapes. It is None until there is a model.
    gains: Floats | None = None
    promising: set[int] = field(default_factory=set)
    results_seen: int = -1
    predictions: int = 0
    candidates: list[int] = field(default_factory=list)
    own_results_unseen: int = 0
    # What its search is to try next: each config, whether it votes, and its gain.
    requests: deque[tuple[Point, bool, float | None]] = field(default_factory=deque)
    wake: Callable[[], None] = lambda: None
    is_open: bool = False


class Planner:
    """The shapes that search one space, and which config each of them tries next. Callers hold its `lock`."""

    def __init__(self, space: Space, knowledge: PriorKnowledge, settings: Settings, constants: SearchConstants) -> None:
        self.lock = threading.RLock()
        self._space = space
        self._workers = settings.workers
        self._trial_cost = knowledge.trial_cost
        self._max_registers = knowledge.max_registers
        self._rng = np.random.default_rng(settings.seed)
        self._encode = Encoder(space)
        self._compile_model = CompileModel(self._encode, knowledge.prior, knowledge.fitter)
        self._is_whole = space.points is not None and space.size <= MAX_ROWS
        points = space.points if self._is_whole else space.sample(self._rng, FIRST_CONFIGS) + space.examples
        design = first_points(space, replace(settings, max_trials=None))
        self._points = list(dict.fromkeys([*design, *(points or ())]))
        self._design_size = len(design)
        self._rows = {point: row for row, point in enumerate(self._points)}
        self._features = self._encode(self._points)
        self._indices = np.array(self._points)
        self._model = JointModel(self._features, constants)
        self._shapes: list[Shape] = []
        self._open: list[Shape] = []
        self._known: set[tuple[str, tuple[int, ...]]] = set()
        self._binaries: dict[str, _Binaries] = {}
        # By config: a trial with its resources or its failure, and its neighbours.
        self._examples: dict[int, Trial] = {}
        self._neighbours: dict[int, list[int]] = {}
        # Columns of the table, each with the state that it was computed in.
        self._chance = 0, np.zeros(0)
        self._compile_s = -1, np.zeros(0)
        self._median_compile_s = 0.0
        self._usual_s: tuple[int, float | None] = 0, None
        self._results = 0
        self._has_news = True

    def join(self, own: PastSearch, others: Sequence[PastSearch], wake: Callable[[], None]) -> Shape:
        """Add a shape with its resumed trials, and any stored searches that are new. `wake` announces requests."""
        self._known.add((own.specialisation, own.sizes))
        for past in others:
            if (past.specialisation, past.sizes) not in self._known:
                self._known.add((past.specialisation, past.sizes))
                self._add_shape(past)
        shape = self._add_shape(own)
        shape.wake = wake
        shape.is_open = True
        self._open.append(shape)
        return shape

    def leave(self, shape: Shape) -> None:
        if shape.is_open:
            self._close(shape)
            shape.binaries.coming -= shape.pending
            self._has_news = True
            for other in self._open[:1]:
                other.wake()
        shape.wake = lambda: None

    def is_alone(self, shape: Shape) -> bool:
        """Whether no other shape has timings."""
        return not self._model.neighbours(shape.number)

    def request(self, shape: Shape, point: Point, *, votes: bool = False, gain: float | None = None) -> None:
        row = self._row_of(point)
        if row in shape.tried:
            return
        self.note_start(shape, point)
        if votes:
            shape.voters.add(row)
        shape.requests.append((point, votes, gain))
        shape.wake()

    def note_start(self, shape: Shape, point: Point) -> None:
        row = self._row_of(point)
        shape.tried.add(row)
        shape.pending.add(row)
        # Nobody may wait for the trial of a shape that has left, since `plan` waits only for those of open ones.
        if shape.is_open and row not in shape.binaries.built:
            shape.binaries.coming.add(row)
        if shape.gains is not None:
            shape.gains[row] = 0.0
            shape.promising.discard(row)

    def note_compiled(self, shape: Shape, point: Point, trial: Trial) -> None:
        self._note_binary(shape.binaries, self._row_of(point), trial)
        self._has_news = True

    def note_result(self, shape: Shape, point: Point, trial: Trial) -> None:
        row = self._row_of(point)
        self._note_binary(shape.binaries, row, trial)
        self._note_time(shape, row, trial)
        shape.pending.discard(row)
        if trial.status is Status.OK and trial.needs_vote:
            shape.voters_wanted = VOTERS
        shape.own_results_unseen += 1
        shape.fruitless += 1
        if trial.ms and trial.ms < shape.to_beat:
            shape.to_beat = (1 - PROGRESS) * trial.ms
            shape.fruitless = 0
        shape.binaries.coming.discard(row)
        if shape.is_open and not (trial.built or trial.had_host_trouble):
            shape.binaries.lost.add(row)
        self._results += 1
        self._has_news = True

    def lacks_voters(self, shape: Shape) -> bool:
        return shape.is_open and len(shape.voters) < shape.voters_wanted and shape.designed < self._design_size

    def has_binary(self, shape: Shape, point: Point) -> bool:
        return self._rows.get(point) in shape.binaries.built

    def compile_s(self, point: Point) -> float:
        row = self._row_of(point)
        return float(self._predicted_compile_s()[row])

    def usual_compile_s(self) -> float | None:
        """The longest compile time among the shapes' best configs, or the median of all if that is longer."""
        examples, usual = self._usual_s
        if len(self._examples) > examples and (built := [row for row, each in self._examples.items() if each.built]):
            seconds = self._predicted_compile_s()
            leaders = [row for shape in self._open if (row := self._model.fastest(shape.number)) is not None]
            usual = max([statistics.median(seconds[built].tolist()), *seconds[leaders].tolist()])
            self._usual_s = len(self._examples), usual
        return usual

    def plan(self) -> None:
        """Give the shapes their next configs, and close those that have nothing more to gain."""
        # A new prediction may take away the gain that a shape was waiting for, and then no result would follow.
        while self._open and (self._has_news or not any(shape.pending for shape in self._open)):
            self._has_news = False
            for shape in self._open:
                while self.lacks_voters(shape):
                    self._explore(shape)
            self._plan_timings()
            self._close_settled()
            self._plan_compilations()

    def _close_settled(self) -> None:
        busy = {shape.number for shape in self._open if shape.pending or self._may_gain(shape)}

        def is_settled(shape: Shape) -> bool:
            return busy.isdisjoint([shape.number, *self._model.neighbours(shape.number)[:WAITS_FOR]])

        for shape in filter(is_settled, self._open):
            self._predict(shape)
            if self._may_gain(shape):
                busy.add(shape.number)
        for shape in list(filter(is_settled, self._open)):
            self._close(shape)

    def _plan_timings(self) -> None:
        """The GPU gets its work just in time, so that each choice can use the latest results."""
        waiting = {shape: len(shape.pending & shape.binaries.built) for shape in self._open}
        room = BACKLOG - sum(waiting.values())
        for shape in sorted(self._open, key=lambda shape: shape.results_seen):
            if room <= 0:
                return
            if not waiting[shape] and (shape.gains is None or self._worth_timing(shape)):
                self._predict(shape)
                for row in self._worth_timing(shape)[:BATCH]:
                    self.request(shape, self._points[row])
                    room -= 1

    def _plan_compilations(self) -> None:
        room = self._workers - sum(len(each.coming - each.built) for each in self._binaries.values())
        if room <= 0:
            return
        for shape in self._open:
            if shape.gains is None:
                self._predict(shape)
            while shape.gains is None and room > 0 and shape.designed < self._design_size:
                self._explore(shape)
                room -= 1
        scores = {binaries: self._scores(binaries) for binaries in dict.fromkeys(s.binaries for s in self._open)}
        while room > 0 and any(map(np.any, scores.values())):
            binaries = max(scores, key=lambda each: scores[each].max())
            row = int(scores[binaries].argmax())
            shape, _ = max(
                self._gains_by_shape(binaries), key=lambda pair: pair[1][row] * (1 + STICKINESS * len(pair[0].pending))
            )
            if shape.own_results_unseen >= OWN_LAG or self._results > shape.results_seen + LAG:
                self._predict(shape)
                scores[binaries] = self._scores(binaries)
                continue
            self.request(shape, self._points[row], gain=float(self._summed_gains(binaries)[row]))
            scores[binaries] *= self._unlike(row)
            scores[binaries][row] = 0.0
            room -= 1

    def _explore(self, shape: Shape) -> None:
        """Request the next config of the initial design, which is at the top of the table."""
        row = shape.designed
        shape.designed += 1
        if row not in shape.binaries.lost:
            self.request(shape, self._points[row], votes=True)

    def _close(self, shape: Shape) -> None:
        self._open.remove(shape)
        shape.is_open = False
        shape.gains = shape.binaries.gains = None
        shape.wake()

    def _worth_timing(self, shape: Shape) -> list[int]:
        gains = shape.gains
        rows = shape.promising & shape.binaries.built - shape.binaries.coming
        return [] if gains is None else sorted(rows, key=lambda row: -gains[row])

    def _may_gain(self, shape: Shape) -> bool:
        binaries = shape.binaries
        if shape.gains is None:
            return shape.designed < self._design_size or bool(binaries.coming)
        rows = shape.promising - binaries.lost
        if not (rows.isdisjoint(binaries.built) and rows.isdisjoint(binaries.coming)):
            return True
        return bool(rows) and bool(self._summed_gains(binaries)[list(rows)].max() >= WORTH_COMPILING)

    def _gains_by_shape(self, binaries: _Binaries) -> list[tuple[Shape, Floats]]:
        return [(shape, shape.gains) for shape in self._open if shape.binaries is binaries and shape.gains is not None]

    def _summed_gains(self, binaries: _Binaries) -> Floats:
        if binaries.gains is None:
            binaries.gains = sum((gains for _, gains in self._gains_by_shape(binaries)), np.zeros(len(self._points)))
        return binaries.gains

    def _scores(self, binaries: _Binaries) -> Floats:
        """The acquisition function: the summed gain for each second of compiling, or 0 if the gain is too small."""
        gains = self._summed_gains(binaries)
        seconds = self._predicted_compile_s()
        scores = np.where(gains >= WORTH_COMPILING, gains, 0.0)
        scores[[*binaries.built, *binaries.lost, *binaries.coming]] = 0.0
        if scores.any():
            scores /= seconds + self._median_compile_s
            for row in binaries.coming:
                scores *= self._unlike(row)
        return scores

    def _unlike(self, row: int) -> Floats:
        return 1.01 - np.square(np.square(self._model.correlation(row)))

    def _predict(self, shape: Shape) -> None:
        """Bring the shape's gains up to date. Those that are not worth a timing become 0."""
        if shape.results_seen == self._results:
            return
        shape.results_seen = self._results
        shape.own_results_unseen = 0
        fastest = self._model.fastest(shape.number)
        near = [] if fastest is None else self._next_to(fastest)
        is_wanted = np.full(len(self._points), shape.predictions % FULL_EVERY == 0)
        is_wanted[[*shape.candidates, *shape.binaries.built, *near]] = True
        is_wanted[[*shape.tried, *shape.binaries.lost]] = False
        rows = np.flatnonzero(is_wanted)
        if (estimate := self._model.predict(shape.number, rows)) is None:
            return
        steps = np.ones(len(rows)) if fastest is None else np.abs(self._indices[rows] - self._indices[fastest]).sum(1)
        found = expected_gain(estimate, self._chance_of_success()[rows], steps, shape.fruitless)
        gains = np.zeros(len(self._points))
        gains[rows] = found / self._trial_cost
        gains[list(self._suspects(shape))] *= AFTER_FAILURE
        shape.candidates = np.flatnonzero(gains > CANDIDATE_SHARE * WORTH_TIMING).tolist()
        shape.predictions += 1
        gains[gains < WORTH_TIMING] = 0.0
        shape.gains = gains
        shape.promising = set(np.flatnonzero(gains).tolist())
        shape.binaries.gains = None

    def _suspects(self, shape: Shape) -> set[int]:
        """The configs that have failed at the nearest shape that tried them."""
        found: set[int] = set()
        for number in reversed(self._model.neighbours(shape.number)):
            found = (found - self._shapes[number].tried) | self._shapes[number].failed
        return found

    def _next_to(self, row: int) -> list[int]:
        if row not in self._neighbours:
            point = self._points[row]
            steps = steps_from(self._space, point)
            self._add_points(steps if self._is_whole else steps + self._space.mutations(point, self._rng, MUTATIONS))
            self._neighbours[row] = [self._rows[step] for step in steps]
        return self._neighbours[row]

    def _row_of(self, point: Point) -> int:
        if point not in self._rows:
            self._add_points([point])
        return self._rows[point]

    def _add_points(self, points: Sequence[Point]) -> None:
        new = [point for point in dict.fromkeys(points) if point not in self._rows]
        if not new:
            return
        self._rows |= {point: row for row, point in enumerate(new, len(self._points))}
        self._points += new
        self._features = self._encode(self._points)
        self._indices = np.array(self._points)
        self._model.add_configs(self._features.inputs[-len(new) :])
        for shape in self._open:
            shape.gains = None if shape.gains is None else np.pad(shape.gains, (0, len(new)))
            shape.binaries.gains = None

    def _add_shape(self, past: PastSearch) -> Shape:
        number = self._model.add_shape(past.specialisation, past.sizes)
        shape = Shape(number, self._binaries.setdefault(past.specialisation, _Binaries()))
        self._shapes.append(shape)
        for trial in past.trials:
            if trial.status is not Status.SKIPPED and (point := self._space.point(trial.config)) is not None:
                row = self._row_of(point)
                if trial.blind:
                    shape.voters.add(row)
                self._note_binary(shape.binaries, row, trial)
                self._note_time(shape, row, trial)
        self._results += 1
        self._has_news = True
        return shape

    def _note_binary(self, binaries: _Binaries, row: int, trial: Trial) -> None:
        is_killed = trial.status is Status.COMPILE_TIMEOUT
        if trial.compile_s and not trial.cached and (trial.built or is_killed):
            self._compile_model.observe(Observation(self._points[row], trial.compile_s, is_killed))
        if trial.built:
            binaries.built.add(row)
        elif trial.status in (Status.COMPILE_ERROR, Status.OUT_OF_RESOURCES):
            binaries.lost.add(row)

    def _note_time(self, shape: Shape, row: int, trial: Trial) -> None:
        self._model.observe(shape.number, row, trial.ms)
        shape.tried.add(row)
        if not trial.reading_ms:
            shape.voters.discard(row)
        if trial.status not in (Status.SKIPPED, Status.COMPILE_TIMEOUT):
            if trial.status is not Status.OK:
                shape.failed.add(row)
            if row not in self._examples or trial.status is Status.OK:
                self._examples[row] = copy.copy(trial)

    def _predicted_compile_s(self) -> Floats:
        model = self._compile_model
        model.refit()
        version, seconds = self._compile_s
        if version != model.version or len(seconds) < len(self._points):
            self._compile_s = model.version, model.predict(self._features)
            self._median_compile_s = float(np.median(self._compile_s[1]))
        return self._compile_s[1]

    def _chance_of_success(self) -> Floats:
        examples, chance = self._chance
        if len(self._examples) > 1.05 * examples or len(chance) < len(self._points):
            leaders = (self._examples.get(self._model.fastest(shape.number) or 0) for shape in self._open)
            avoids_spills = not any(trial and trial.spills for trial in leaders)
            rows = list(self._examples)
            trials = list(self._examples.values())
            chance = success_probability(self._features, rows, trials, self._max_registers, avoids_spills)
            self._chance = len(self._examples), chance
        chance[[row for row, trial in self._examples.items() if trial.status is Status.OK]] = 1.0
        return chance
