"""Gives each step the cheapest active classes whose softmax is near enough to the exact one.

From the cheapest on, those are a pool for the batch, each sample's own classes from the index's
scan, more of them, and all classes. A probe now and then measures the error. Costs come from a
formula and not from the clock, so that a run repeats. The squared error is taken to fall in
proportion to the number of classes.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.selection.pool import Pool
from lit_shift.wta.selection.probe import Affine, Probe
from lit_shift.wta.selection.sampler import sections_for_draws
from lit_shift.wta.settings import Settings

# The errors at which words, purchases and image features train about as they do densely. A pool's
# must be lower, since all samples share it.
POOL_ERROR, SCAN_ERROR = 0.07, 0.17
FIRST_DRAWS, FEWEST_DRAWS = 1024, 256
# A rare class should be drawn more often than it is a label, or its row learns from labels alone.
DRAWS_PER_RARE_LABEL = 2
MOST_ACTIVE, MOST_LOGITS = 8192, 1 << 25
RARER_PROBES = 4  # under the scan than under a pool
# On a CPU, in a matrix product's multiply-adds: a logit's way through the loss, a weight's update,
# one section of a class's score, and a multiply-add with a scattered row.
LOSS_COST, UPDATE_COST, SECTION_COST, SCATTERED_COST = 130, 100, 1.5, 8

Drawn = tuple[Tensor, Tensor]  # classes and their log weights


class Step(NamedTuple):
    settings: Settings
    rows: int
    classes: int
    width: int

    @property
    def most_active(self) -> int:
        return min(MOST_ACTIVE, MOST_LOGITS // self.rows, self.classes)

    def pool_as_costly_as(self, active: float) -> float:
        """The size of the pool that takes as long as a scan for so many classes of each sample."""
        settings, rows, classes, width = self
        sections = settings.num_hashes * settings.sections
        scores = SECTION_COST * sections_for_draws(sections, width, settings.window) * classes
        logits, update = active * (3 * SCATTERED_COST * width + LOSS_COST), UPDATE_COST * width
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
    period: int = 0  # between probes, which doubles while they bring no surprise
    steps_to_probe: int = 0


class Planner:
    def __init__(self, settings: Settings, pool: Pool, plan: Plan) -> None:
        self.settings, self.pool, self.plan = settings, pool, plan
        self.first_seed = seeded.sampling_seed(settings.seed)

    def draw(
        self,
        layer: Layer,
        x: Tensor,
        forced: Tensor,
        samples_seen: int,
        affine: Affine,
        scan: Callable[[int, bool], Drawn],
    ) -> Drawn:
        """`scan(more, rehash)` gives each sample so many classes more than the settings say.

        A probe sees it with fresh codes, since more classes are no cure for stale ones.
        """
        step, plan = Step(self.settings, len(x), *layer.weight.shape[:2]), self.plan
        labels, repeats = forced[forced >= 0].unique(return_counts=True)
        usual, seed = self.settings.active_count(1, step.classes), self.first_seed + samples_seen
        room = min(step.pool_as_costly_as(usual), step.most_active) - len(labels)
        probe = Probe(layer, x, forced, affine) if plan.steps_to_probe <= 0 else None
        if probe and room >= FEWEST_DRAWS:
            self._probe_pool(probe, labels, int((repeats == 1).sum()), room, ~seed)
        if probe:
            longest = self.settings.rehash_every * (1 if plan.pools else RARER_PROBES)
            plan.period = plan.steps_to_probe = min(max(2 * plan.period, 1), longest)
        plan.steps_to_probe -= 1
        self.pool.counts.index_add_(0, labels, repeats.float())
        if plan.pools and room >= FEWEST_DRAWS:
            return self.pool.draw(labels, seed)
        active = max(min(int(plan.active), step.most_active), usual)
        in_full = active > usual and step.is_cheaper_in_full(active)
        if in_full and not probe:
            classes = torch.arange(step.classes, device=x.device)[None]
            return classes, torch.zeros_like(classes, dtype=torch.float32)
        drawn = scan(active - usual, bool(probe))
        if probe:
            may_grow = active < step.most_active and not in_full
            self._probe_scan(probe.error(*drawn) / SCAN_ERROR, active, usual, may_grow)
        return drawn

    def _probe_pool(self, probe: Probe, labels: Tensor, rare: int, room: float, seed: int) -> None:
        """A pool that has served may grow half as costly again, or the two would take turns."""
        plan, least = self.plan, max(FEWEST_DRAWS, DRAWS_PER_RARE_LABEL * rare)
        self.pool.spread(tried := min(plan.draws or FIRST_DRAWS, room))
        excess = probe.error(*self.pool.draw(labels, seed)) / POOL_ERROR
        needed = max(tried * excess**2, least) if math.isfinite(excess) else math.inf
        plan.draws = _revised(plan.draws, min(needed, 4 * room), not excess < 2)
        plan.pools = plan.draws <= room * (1.5 if plan.pools else 1)
        if plan.pools and not 0.8 < min(plan.draws, room) / tried < 1.25:
            self.pool.spread(min(plan.draws, room))

    def _probe_scan(self, excess: float, tried: int, usual: int, may_grow: bool) -> None:
        """NaN says nothing of how many classes are needed."""
        plan, excess = self.plan, excess if math.isfinite(excess) else 1
        needed = min(max(tried * excess**2, usual / 2), 2 * tried, MOST_ACTIVE)
        is_far_off = may_grow if excess > 1.3 else excess < 0.7 and tried > usual
        plan.active = _revised(plan.active, needed, is_far_off)
        if is_far_off:
            plan.period = min(plan.period, self.settings.rehash_every // 4)
            plan.steps_to_probe = plan.period - 1

    def state_dict(self) -> dict[str, Any]:
        return {"pool": [tensor.clone() for tensor in self.pool], "plan": asdict(self.plan)}

    @staticmethod
    def from_state_dict(settings: Settings, state: dict[str, Any]) -> "Planner":
        pool = Pool(*(tensor.to("cpu", copy=True) for tensor in state["pool"]))
        return Planner(settings, pool, Plan(**state["plan"]))
