import pytest

from lit_shift._errors import InputError
from lit_shift.training.schedules import Schedule


def test_falling_schedules_and_warmup():
    assert [Schedule("linear", [], [], 0).factor(step, 4) for step in (0, 1, 4)] == [1, 0.75, 0]
    factors = [Schedule("cosine", [], [], 2).factor(step, 10) for step in (0, 5, 10, 11)]
    assert factors == pytest.approx([0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("cyclic", [], [], 0), "one of steps, epochs, cosine, linear"),
        (("steps", [1, 2], [0.1], 0), "equally many"),
        (("steps", [1], [-0.1], 0), "negative"),
        (("cosine", [1], [0.1], 0), "takes no milestones"),
    ],
)
def test_impossible_schedules(settings, message):
    with pytest.raises(InputError, match=message):
        Schedule(*settings)
