"""Lightning's `sync_batchnorm`, with timm's conversion and the model's own layers back at the end.

torch's conversion drops the activation inside timm's `BatchNormAct2d`, and Lightning's way back
leaves layers of a class of its own, which no fused block takes. The first is
https://github.com/pytorch/pytorch/issues/187298; a `revert` that put back the layers which `apply`
took would end the second.
"""

from lightning.pytorch.plugins import LayerSync
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn

from lit_shift._errors import InputError
from lit_shift._torch_private import BatchNorm


class TimmSyncBatchNorm(LayerSync):
    def __init__(self) -> None:
        self.norms: dict[str, BatchNorm] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        norms = {
            name: layer
            for name, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        }
        for name, norm in norms.items():
            if type(norm).forward not in (BatchNorm.forward, BatchNormAct2d.forward):
                raise InputError(
                    f"sync_batchnorm would lose what {name}, a {type(norm).__name__}, does in its "
                    "own forward; leave the option out, and convert the model yourself"
                )
        self.norms, synced = norms, {norm: convert_sync_batchnorm(norm) for norm in norms.values()}
        for name, norm in norms.items():
            model.set_submodule(name, synced[norm])
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for name, norm in self.norms.items():
            synced = model.get_submodule(name)
            for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(norm, key, getattr(synced, key))
            norm.training = synced.training
            model.set_submodule(name, norm)
        self.norms = {}
        return model
