"""Counts a model's right and wrong answers, in memory that grows with the confused pairs alone."""

import heapq
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from lit_shift.inference.predictor import Prediction

MISTAKES = 48


class Mistake(NamedTuple):
    probability: float
    path: Path
    label: str
    predicted: str


class ClassScore(NamedTuple):
    """`precision` is None if the class was never predicted, and `recall` if it has no photos."""

    name: str
    photos: int
    precision: float | None
    recall: float | None


class Tally:
    def __init__(self) -> None:
        self.pairs: Counter[tuple[str, str]] = Counter()  # (label, predicted)
        self.photos = self.top1 = self.top5 = 0
        self._mistakes: list[Mistake] = []

    def add(self, path: Path, label: str, top: list[Prediction]) -> None:
        """`top` is the five likeliest classes."""
        best = top[0]
        self.pairs[label, best.name] += 1
        self.photos += 1
        self.top1 += best.name == label
        self.top5 += any(name == label for name, _ in top)
        if best.name != label:
            keep = heapq.heappush if len(self._mistakes) < MISTAKES else heapq.heappushpop
            keep(self._mistakes, Mistake(best.probability, path, label, best.name))

    def summary(self) -> str:
        top1, top5 = self.top1 / self.photos, self.top5 / self.photos
        return f"{top1:.2%} top-1 and {top5:.2%} top-5 on {self.photos:,} photos"

    def confident_mistakes(self) -> list[Mistake]:
        return sorted(self._mistakes, reverse=True)

    def confusions(self, most: int) -> list[tuple[tuple[str, str], int]]:
        wrong = Counter({pair: count for pair, count in self.pairs.items() if pair[0] != pair[1]})
        return wrong.most_common(most)

    def class_scores(self) -> list[ClassScore]:
        """Of each class that has photos or was predicted, the lowest recall first."""
        labelled: Counter[str] = Counter()
        predicted: Counter[str] = Counter()
        for (label, name), count in self.pairs.items():
            labelled[label] += count
            predicted[name] += count

        def score(name: str) -> ClassScore:
            right, totals = self.pairs[name, name], (predicted[name], labelled[name])
            precision, recall = (right / total if total else None for total in totals)
            return ClassScore(name, labelled[name], precision, recall)

        scores = map(score, sorted({*labelled, *predicted}))
        return sorted(scores, key=lambda s: (s.recall is None, s.recall, -s.photos))
