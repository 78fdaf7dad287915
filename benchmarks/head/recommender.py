"""Runs examples/recommender.py with the dense layer and then with the head.

python -m benchmarks.head.recommender BEAUTY.txt

A time is the whole program's, with its validation and test.
"""

from pathlib import Path

from benchmarks.common import harness
from examples import recommender


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    methods = {}
    for name, options in {"dense": ["--dense"], "head": []}.items():
        began = harness.clock()
        scores = recommender.main([str(args.path), *options])
        methods[name] = {key: round(value, 5) for key, value in scores.items()}
        methods[name]["seconds"] = round(harness.clock() - began, 1)
    harness.save({"methods": methods}, args.out)


if __name__ == "__main__":
    main()
