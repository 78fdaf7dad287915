"""The optimizers' names that stand for one of ours when the model has a hashed head."""

from lit_shift.wta import HashedAdamW, HashedSGD

HASHED: dict[str, type[HashedSGD | HashedAdamW]] = {
    "sgd": HashedSGD,
    "momentum": HashedSGD,
    "adamw": HashedAdamW,
}
