import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune

from lit_shift import HashedSGD, WTAHashHead, swap_head
from lit_shift.wta.head import heads_in

CLASSES = 43


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=CLASSES, **options)


def from_torchvision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=CLASSES, **options)


VISION = {
    "addressnet": (from_timm("addressnet_20"), 32, ["head.fc"]),
    "resnet": (from_timm("test_resnet"), 32, ["fc"]),
    "convolution": (from_timm("resnetv2_18"), 32, ["head.fc"]),
    "dla": (from_timm("dla46_c"), 32, ["fc"]),
    "dpn": (from_timm("dpn48b"), 32, ["classifier"]),
    "mlp": (from_timm("caformer_s18"), 32, ["head.fc.fc2"]),
    "levit": (from_timm("levit_128s", img_size=64), 64, ["head.linear", "head_dist.linear"]),
    "deit": (
        from_timm("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
        32,
        ["head", "head_dist"],
    ),
    "mobilenet": (from_torchvision("mobilenet_v3_small"), 32, ["classifier.3"]),
    "shufflenet": (from_torchvision("shufflenet_v2_x0_5"), 32, ["fc"]),
    "squeezenet": (from_torchvision("squeezenet1_1"), 48, ["classifier.1"]),
    "inception": (
        from_torchvision("inception_v3", init_weights=False),
        299,
        ["AuxLogits.fc", "fc"],
    ),
    "sequential": (
        lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(12, 9), nn.Linear(9, CLASSES), nn.LogSoftmax(1)
        ),
        2,
        ["2"],
    ),
}


@pytest.mark.filterwarnings("ignore:.*compute all its logits")
@pytest.mark.parametrize("kind", VISION)
def test_vision_models_keep_their_weights_and_train_hashed(kind):
    make, size, paths = VISION[kind]
    model, x, y = make().eval(), torch.randn(2, 3, size, size), torch.tensor([3, 40])
    with torch.no_grad():
        expected, parameters = model(x), dict(model.named_parameters())
        assert swap_head(model, num_active=4) is model
        assert list(heads_in(model)) == paths
        assert [*parameters.items()] == [*model.named_parameters()]
        assert not any(module.training for module in model.modules())
        torch.testing.assert_close(model(x), expected)

    heads = heads_in(model).values()
    model.requires_grad_(False).train()
    before = [head.requires_grad_().weight.detach().clone() for head in heads]
    optimizer = HashedSGD(model, 1)
    outputs = model(x)
    sum(F.cross_entropy(o, y) for o in (outputs if kind == "inception" else [outputs])).backward()
    optimizer.step()
    for head, old in zip(heads, before, strict=True):
        # These three pool or average their logits, which is exact.
        most = CLASSES if kind in ("squeezenet", "levit", "deit") else 8
        assert 0 < (head.weight != old).flatten(1).any(1).sum() <= most
        assert head.to_linear().weight is head.weight


def test_dtype_device_aliases_and_a_bare_layer():
    model = nn.Module()
    model.fc = model.alias = nn.Linear(4, 9, bias=False, device="meta", dtype=torch.float16)
    swap_head(model)
    assert isinstance(model.fc, WTAHashHead) and model.alias is model.fc
    assert (model.fc.weight.dtype, model.fc.weight.is_meta, model.fc.bias) == (
        torch.float16,
        True,
        None,
    )
    head = model.fc
    assert swap_head(model, num_active=2).fc is head and head.settings["num_active"] == 2
    assert isinstance(swap_head(nn.Linear(4, 9)), WTAHashHead)


def test_where_it_cannot_tell_it_lists_candidates_and_takes_a_path():
    model = nn.ModuleDict({"colour": nn.Linear(4, 9), "shape": nn.Linear(4, 5)})
    before = list(model.modules())
    for path, settings, message in [
        (None, {}, r"(?s)cannot tell.*colour \(9 outputs\).*shape \(5 outputs\)"),
        ("size", {}, r"(?s)no module 'size'.*colour"),
        ("shape", {"num_active": 6}, "num_active must be from 1 to 5"),
        ("shape", {"hashes": 6}, "no setting 'hashes'"),
    ]:
        with pytest.raises(ValueError, match=message):
            swap_head(model, path, **settings)
        assert list(model.modules()) == before
    assert list(heads_in(swap_head(model, "shape"))) == ["shape"]


def test_it_never_takes_an_inner_layer_for_the_classifier():
    pruned = nn.Sequential(nn.Linear(4, 9))
    prune.random_unstructured(pruned[0], "weight", 0.5)
    headless = timm.create_model("test_vit", num_classes=0)
    wide_end = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 3))
    for model in (pruned, headless, wide_end, nn.ReLU(), nn.Sequential(headless)):
        with pytest.raises(ValueError, match=r"cannot tell|pruned"):
            swap_head(model)
        assert not heads_in(model)


def without_weights(name, classes=CLASSES, **options):
    with torch.device("meta"):
        return timm.create_model(name, num_classes=classes, **options)


@pytest.mark.parametrize(
    ("name", "classes", "paths"),
    [
        ("repvit_m0_9", CLASSES, ["head.head.l", "head.head_dist.l"]),
        ("repvit_m0_9", 384, ["head.head.l", "head.head_dist.l"]),
        ("crossvit_9_240", 256, ["head.0", "head.1"]),
    ],
)
def test_classifiers_side_by_side_are_all_swapped(name, classes, paths):
    assert list(heads_in(swap_head(without_weights(name, classes)))) == paths


def test_timms_undeclared_auxiliary_classifier_is_swapped():
    inception = swap_head(without_weights("inception_v3", aux_logits=True))
    assert list(heads_in(inception)) == ["AuxLogits.fc", "fc"]


def test_adapters_elsewhere_and_a_trained_copy_of_the_classifier_are_no_obstacle():
    body = nn.ModuleDict({"base_layer": nn.Linear(4, 4), "lora_A": nn.Linear(4, 2)})
    copies = {"original_module": nn.Linear(4, 9), "modules_to_save": nn.Linear(4, 9)}
    model = swap_head(nn.ModuleDict({"body": body, "score": nn.ModuleDict(copies)}))
    assert list(heads_in(model)) == ["score.modules_to_save"]
