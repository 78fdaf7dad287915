import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

from lit_shift._errors import InputError
from lit_shift.training.schedules import Schedule
from tests.training.support import last, tiny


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


def rates(trainer, data, path=None, schedule="steps", warmup_steps=50, **options):
    """Of each step, as a share of `lr`; and the run's last checkpoint. An epoch has four steps."""
    seen = []
    note = LambdaCallback(
        on_train_batch_start=lambda run, *_: seen.append(run.optimizers[0].param_groups[0]["lr"])
    )
    run = trainer(callbacks=[note], limit_val_batches=0, **options)
    run.fit(tiny(lr=0.01, schedule=schedule, warmup_steps=warmup_steps), data, ckpt_path=path)
    return [rate * 100 for rate in seen], last(run)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "linear", "max_steps": 4}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "epochs", "max_epochs": 5, "max_steps": 3}, [0.5, 1, 1]),
        ({"max_epochs": 10, "max_steps": 5}, [0.25, 0.5, 0.75, 1, 1]),
        ({"max_epochs": 100, "max_steps": 3, "warmup_steps": 2}, [0.5, 1, 1]),
        ({"max_steps": 2}, [0.02, 0.04]),
    ],
)
def test_warm_up_takes_at_most_a_tenth_of_the_run(trainer, data, options, expected):
    assert rates(trainer, data, **options)[0] == pytest.approx(expected)


def test_a_run_that_began_without_that_limit_keeps_its_rates(trainer, data):
    _, path = rates(trainer, data, max_epochs=3, max_steps=1)
    torch.save(torch.load(path) | {"lr_schedulers": [{"step": 1}]}, path)
    for step in (2, 3):
        seen, path = rates(trainer, data, path, max_epochs=3, max_steps=step)
        assert seen == pytest.approx([step / 50])


@pytest.mark.parametrize("settings", [{"schedule": "cosine"}, {"warmup_steps": 5}])
def test_a_loader_that_was_asked_for_its_length_still_gets_its_state(trainer, settings):
    class Stateful(DataLoader):
        def state_dict(self):
            return {"place": 1}

        def load_state_dict(self, state):
            loaded.append(state)

    loaded, loader = [], Stateful(TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4) % 3), 2)
    first = trainer(max_epochs=1, max_steps=1)
    first.fit(tiny(**settings), loader)
    trainer(max_epochs=1).fit(tiny(**settings), loader, ckpt_path=last(first))
    assert loaded == [{"place": 1}]
