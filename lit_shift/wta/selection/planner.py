"""Gives each step the cheapest active classes whose softmax is near enough to the exact one.

From the cheapest on, those are a pool for the batch, each sample's own classes from the index's
scan, more of them, and all classes. A probe now and then measures the error. Costs come from a
formula and not from the clock, so that a run repeats. The squared error is taken to fall in
proportion to the number of classes.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.functional.take_rows import sums_in_full_precision
from lit_shift.native.backend import is_on_gpu
from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Choice
from lit_shift.wta.selection.pool import Pool, beside_labels, with_labels
from lit_shift.wta.selection.probe import Affine, Probe
from lit_shift.wta.selection.sampler import sections_for_draws
from lit_shift.wta.settings import Settings

# The errors at which words, purchases and image features train about as they do densely. A pool's
# must be lower, since all samples share it.
POOL_ERROR, SCAN_ERROR = 0.09, 0.17
FIRST_DRAWS, FEWEST_DRAWS = 1024, 256
MOST_ACTIVE, MOST_LOGITS = 8192, 1 << 25
LAG = 2  # steps after which a GPU's probe is read, so that its queue never runs dry
RARER_PROBES = 4  # under the scan than under a pool
# On a CPU, in a matrix product's multiply-adds: a logit's way through the loss, a weight's update,
# one section of a class's score, and a multiply-add with a scattered row.
LOSS_COST, UPDATE_COST, SECTION_COST, SCATTERED_COST = 130, 100, 1.5, 8


class Step(NamedTuple):
    settings: Settings
    rows: int
    classes: int
    width: int
    updates_rows: bool  # only the active ones, as a hashed optimizer does
    labels_apart: bool  # whether they may lie beside a pool

    @property
    def most_active(self) -> int:
        return min(MOST_ACTIVE, MOST_LOGITS // self.rows, self.classes)

    def pool_as_costly_as(self, active: float) -> float:
        """The size of the pool that takes as long as a scan for so many classes of each sample."""
        settings, rows, classes, width = self[:4]
        sections = settings.num_hashes * settings.sections
        scores = SECTION_COST * sections_for_draws(sections, width, settings.window) * classes
        logits = active * (3 * SCATTERED_COST * width + LOSS_COST)
        update = UPDATE_COST * width * self.updates_rows
        scan = rows * (scores + logits) + update * min(rows * active, classes)
        return scan / (rows * (3 * width + LOSS_COST) + update)

    def is_cheaper_in_full(self, active: float) -> bool:
        fits = self.rows * self.classes <= MOST_LOGITS
        return fits and self.pool_as_costly_as(active) >= self.classes


def _revised(amount: float, needed: float, is_far_off: bool) -> float:
    """One probe is noisy, so it counts only in part unless it is the first, or far off."""
    return needed if is_far_off or not amount else amount + (needed - amount) / 4


@dataclass
class Plan:
    """What the probes have found. The first two are 0 until they are measured."""

    draws: float = 0.0  # that a pool needs
    active: float = 0.0  # that each sample needs from the scan
    pools: bool = False
    spread: int = 0  # the draws for which the pool's chances were made
    period: int = 0  # between probes, which doubles while they bring no surprise
    steps_to_probe: int = 0
    steps: int = 0


class Finding:
    """The numbers `of` a pool's or a scan's probe, on their way to the host."""

    def __init__(self, due: int, of: str, numbers: Tensor, known: tuple) -> None:
        self.due, self.of, self.known = due, of, known
        self.numbers = numbers.to("cpu", non_blocking=True)
        self.arrival = numbers.is_cuda and torch.cuda.current_stream(numbers.device).record_event()

    def read(self) -> tuple[int, str, Tensor, tuple]:
        if self.arrival:
            self.arrival.synchronize()
        return self.due, self.of, self.numbers, self.known


def _rare_labels(forced: Tensor) -> Tensor:
    """How many occur just once."""
    labels = F.pad(forced.flatten().sort().values, (1, 1), value=-1)
    differs = labels.diff() != 0
    return (differs[:-1] & differs[1:]).sum()


class Planner:
    def __init__(self, settings: Settings, pool: Pool, plan: Plan, findings: Iterable = ()) -> None:
        self.settings, self.pool, self.plan = settings, pool, plan
        self.findings = deque(Finding(*each) for each in findings)
        self.first_turn = seeded.sampling_seed(settings.seed)

    def draw(
        self,
        step: Step,
        layer: Layer,
        x: Tensor,
        forced: Tensor,
        affine: Affine,
        scan: Callable[[int, bool], Choice],
    ) -> Choice:
        """`scan(more, rehash)` gives each sample so many classes more than the settings say.

        A probe sees it with fresh codes, since more classes are no cure for stale ones.
        """
        plan = self.plan
        on_gpu, plan.steps = is_on_gpu(x), plan.steps + 1
        due, turn = plan.steps + LAG * on_gpu, self.first_turn + plan.steps
        self.pool = Pool(*(tensor.to(x.device) for tensor in self.pool))
        self._take_findings()
        apart = step.labels_apart and forced.size(1) == 1 and sums_in_full_precision(layer.weight)
        labels = forced.flatten()[: 0 if apart else None]  # those that join the pool
        labels = labels.clamp(min=0) if on_gpu else labels[labels >= 0].unique()
        usual = self.settings.active_count(1, step.classes)
        room = int(min(step.pool_as_costly_as(usual), step.most_active)) - len(labels)
        probe = Probe(layer, x, forced, affine) if plan.steps_to_probe <= 0 else None
        if probe and room >= FEWEST_DRAWS:
            self._spread(tried := int(min(plan.draws or FIRST_DRAWS, room)))
            tested = with_labels(self.pool.draw(tried, turn * turn), labels, on_gpu)
            numbers = torch.stack([probe.error(tested), _rare_labels(forced)])
            self._report(Finding(due, "pool", numbers, (tried, room)))
        if probe:
            longest = self.settings.rehash_every * (1 if plan.pools else RARER_PROBES)
            plan.period = plan.steps_to_probe = min(max(2 * plan.period, 1), longest)
        plan.steps_to_probe -= 1
        self.pool.add_labels(forced)
        if plan.pools and room >= FEWEST_DRAWS:
            pool = self.pool.draw(plan.spread, turn)
            return beside_labels(pool, forced) if apart else with_labels(pool, labels, on_gpu)
        active = max(min(int(plan.active), step.most_active), usual)
        in_full = active > usual and step.is_cheaper_in_full(active)
        if in_full and not probe:
            classes = torch.arange(step.classes, device=x.device)[None]
            return Choice(classes, torch.zeros_like(classes, dtype=torch.float32))
        choice = scan(active - usual, bool(probe))
        if probe:
            known = active, usual, active < step.most_active and not in_full
            self._report(Finding(due, "scan", probe.error(choice)[None], known))
        return choice

    def _report(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._take_findings()

    def _take_findings(self) -> None:
        while self.findings and self.findings[0].due <= self.plan.steps:
            _, of, numbers, known = self.findings.popleft().read()
            take: Any = self._pool_probed if of == "pool" else self._scan_probed
            take(*numbers.tolist(), *known)

    def _spread(self, draws: int) -> None:
        self.pool.spread(draws)
        self.plan.spread = draws

    def _pool_probed(self, error: float, rare: float, tried: int, room: int) -> None:
        """A rare class must be drawn as often as it is a label, or its row learns from those alone.

        A pool that has served may grow half as costly again, or the two would take turns.
        """
        plan, least = self.plan, max(FEWEST_DRAWS, rare)
        excess = error / POOL_ERROR
        needed = max(tried * excess**2, least) if math.isfinite(excess) else math.inf
        plan.draws = _revised(plan.draws, min(needed, 4 * room), not excess < 2)
        plan.pools = plan.draws <= room * (1.5 if plan.pools else 1)
        if plan.pools and not 0.8 < min(plan.draws, room) / plan.spread < 1.25:
            self._spread(int(min(plan.draws, room)))

    def _scan_probed(self, error: float, tried: int, usual: int, may_grow: bool) -> None:
        """NaN says nothing of how many classes are needed."""
        plan, excess = self.plan, error / SCAN_ERROR if math.isfinite(error) else 1
        needed = min(max(tried * excess**2, usual / 2), 2 * tried, MOST_ACTIVE)
        is_far_off = may_grow if excess > 1.3 else excess < 0.7 and tried > usual
        plan.active = _revised(plan.active, needed, is_far_off)
        if is_far_off:
            plan.period = min(plan.period, self.settings.rehash_every // 4)
            plan.steps_to_probe = plan.period - 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "pool": [tensor.to("cpu", copy=True) for tensor in self.pool],
            "plan": asdict(self.plan),
            "findings": [each.read() for each in self.findings],
        }

    @staticmethod
    def from_state_dict(settings: Settings, state: dict[str, Any]) -> "Planner":
        pool = Pool(*(tensor.clone() for tensor in state["pool"]))
        return Planner(settings, pool, Plan(**state["plan"]), state["findings"])
