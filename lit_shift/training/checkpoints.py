"""What a Classifier writes into a checkpoint, and takes from one.

This is no callback, since Lightning calls none when it saves the weights alone, in
`load_from_checkpoint`, or before it loads the weights.
"""

from typing import Any

from lit_shift.storage.checkpoint import FORMAT, KEY, Checkpoint, joined_state, split_state
from lit_shift.training import optimizers, sharding, transfer
from lit_shift.training.callbacks.final_weights import FinalWeights
from lit_shift.training.trainers import callback_of, trainer_of
from lit_shift.training.wta_callback import HeadMonitor


def complete(checkpoint: Checkpoint, module: Any) -> None:
    """The weights get the timm model's own keys, so that timm loads the file as it is."""
    module._lineage.follow_growth(module)
    for key in {"num_classes", "model_kwargs"} & {*checkpoint.get("hyper_parameters", ())}:
        checkpoint["hyper_parameters"][key] = module.hparams[key]
    checkpoint["state_dict"], rest = split_state(checkpoint["state_dict"])
    checkpoint[KEY] = {"format": FORMAT, **module._lineage.state(), "module_state": rest}
    module._average.save(checkpoint, module)
    if (trainer := trainer_of(module)) and (final := callback_of(trainer, FinalWeights)):
        final.note(trainer, checkpoint)
    sharding.make_whole(checkpoint, module)


def restore(checkpoint: Checkpoint, module: Any) -> None:
    """Leaves the checkpoint as Lightning would have written it, for Lightning to load."""
    trainer = trainer_of(module)
    module._lineage.binding.restore(module.model, checkpoint, trainer)
    if trainer is None:
        HeadMonitor.of(module.hparams["head"] or {}).restore_heads(module, checkpoint)
    elif trainer.state.fn == "fit":
        transfer.check_resumable(checkpoint, module._lineage.is_frozen)
        module._average.resume(checkpoint)
        optimizers.follow_weight_decay(module, checkpoint)
    checkpoint["state_dict"] = joined_state(checkpoint, module.state_dict())
