"""`optimize_for_inference` as users meet it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import prune

from lit_shift import optimize_for_inference, swap_head
from lit_shift.native import backend
from tests.samples import TINY
from tests.support import DEVICE, OpLog, assert_near, scramble_norms, using_backend, using_threads

OURS = timm.list_models(module=["addressnet", "mobilenet", "shiftresnet"])
# The deeper ShiftResNets only repeat the blocks of shiftresnet_20.
OPTIMIZABLE = sorted({*OURS} - {"mobilenet_cifar_32", "shiftresnet_56", "shiftresnet_110"})


def create(name="addressnet_20", **settings):
    return scramble_norms(timm.create_model(name, **settings)).eval()


def exact(model, x):
    with torch.no_grad():
        return copy.deepcopy(model).double().eval()(x.double())


def two_sizes(model):
    return torch.randn(1, *model.pretrained_cfg["input_size"]), torch.randn(3, 3, 21, 38)


@pytest.mark.parametrize("name", OPTIMIZABLE)
def test_every_model_at_its_own_size_and_another(name):
    fast = optimize_for_inference(model := create(name))
    for x in two_sizes(model):
        assert_near(fast(x), exact(model, x), 5e-6)


@pytest.mark.usefixtures("_bfloat16_inference")
@pytest.mark.parametrize("name", OPTIMIZABLE)
def test_every_model_in_bfloat16(name):
    """About as exact as its own layers in that type, by the last map: logits hide the image."""
    model = create(name, num_classes=0, global_pool="")
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.bias.data *= 0.1  # or little of the image would reach a deep map
    fast = optimize_for_inference(model, dtype=torch.bfloat16)
    for x in two_sizes(model):
        expected, found = exact(model, x), fast(x)
        with using_backend("reference"), torch.no_grad():
            allowed = 1.5 * (copy.deepcopy(model).bfloat16()(x.bfloat16()) - expected).norm()
        assert found.dtype == torch.float32 and (found - expected).norm() < allowed
        assert (fast(-x) - expected).norm() > 2 * allowed


@pytest.mark.parametrize(
    "settings",
    [
        {"num_classes": 0},
        {"num_classes": 0, "global_pool": ""},
        {"global_pool": "catavgmax"},
        {"global_pool": "fast"},
        {"in_chans": 1, "drop_rate": 0.5, "drop_path_rate": 0.5, "num_classes": 33},
    ],
)
def test_other_heads_and_a_model_in_training_mode(settings):
    model = create(**TINY, **settings).train()
    x, before = torch.randn(3, model.in_chans, 9, 6), copy.deepcopy(model.state_dict())
    assert_near(optimize_for_inference(model)(x), exact(model, x))
    assert all(m.training for m in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("enhanced_addressnet_a", {}),
        ("enhanced_addressnet_a", {"out_indices": (0,)}),
        ("enhanced_addressnet_20_concat", {"out_indices": (2, 0)}),
        ("address_mobilenet_025", {"out_indices": (1, 3), "feature_cls": "dict"}),
        ("addressresnet_32_nine", {}),
        ("shiftresnet_20", {}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 0.03)])
def test_a_backbone_gives_each_level(name, settings, dtype, tolerance):
    model, x = create(name, features_only=True, **settings), torch.randn(3, 3, 21, 38)
    fast, expected = optimize_for_inference(model, dtype=dtype), exact(model, x)
    with using_threads(2):  # two samples run alone, and the third is shared
        found = fast(x)
    assert type(found) is type(expected) and len(found) == len(expected)
    assert fast.feature_info.channels() == model.feature_info.channels()
    for level in expected if isinstance(expected, dict) else range(len(expected)):
        assert_near(found[level], expected[level], tolerance)


@pytest.mark.cpu_kernels
def test_a_level_of_the_wrong_size_is_refused():
    fast = optimize_for_inference(create(features_only=True))
    fast.heads[0].reduction = 2
    with pytest.raises(ValueError, match="a tap that does not fit"):
        fast(torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize("exact_eval", [True, False])
def test_a_hashed_head(exact_eval):
    model = swap_head(create(**TINY, num_classes=500), num_active=8, exact_eval=exact_eval)
    x = torch.randn(3, 3, 8, 8)
    logits = optimize_for_inference(model)(x)
    assert type(logits) is torch.Tensor
    assert_near(logits, model(x).detach())


def test_any_batch_layout_and_float_type():
    model = create(**TINY)
    fast, x = optimize_for_inference(model), torch.randn(5, 3, 12, 14).half().float()
    expected = fast(x)
    assert fast(x[:0]).shape == (0, 100)
    spaced = x.repeat_interleave(2, 3)[..., ::2]
    for same in (x.to(memory_format=torch.channels_last), spaced, x.double(), x.half()):
        assert torch.equal(fast(same), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(fast(x), expected)
    assert not fast(x.clone().requires_grad_()).requires_grad
    assert torch.equal(torch.compile(lambda x: fast(x) * 1, backend="eager")(x), expected)


def test_it_works_in_and_out_of_inference_mode():
    model, x = create(**TINY), torch.randn(2, 3, 8, 8)
    with torch.inference_mode():
        fast = optimize_for_inference(model)
        first = fast(x)
    assert torch.equal(fast(x), first)


def test_a_bad_sample_spoils_no_other_and_no_later_call():
    fast, x = optimize_for_inference(create(**TINY)), torch.randn(3, 3, 9, 9)
    clean, bad = fast(x), x.clone()
    bad[1, 0, 4, 4] = torch.nan
    assert fast(bad)[1].isnan().all() and torch.equal(fast(bad)[::2], clean[::2])
    fast(torch.full((3, 3, 7, 11), torch.nan))
    assert torch.equal(fast(x), clean)


def test_threads_share_it_and_results_outlive_later_calls():
    model = create(**TINY)
    inputs = [torch.randn(1 + n % 3, 3, 8 + n % 5, 16) for n in range(12)]
    fast = optimize_for_inference(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs * 20))
    for result, expected in zip(results, [exact(model, x) for x in inputs] * 20, strict=True):
        assert_near(result, expected)


def test_it_keeps_the_weights_that_it_was_made_of():
    model, x = create(**TINY), torch.randn(1, 3, 8, 8)
    fast, expected = optimize_for_inference(model), exact(model, x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_near(fast.half().train()(x), expected)


def test_other_weight_types_and_synchronised_norms():
    model, x = create(**TINY), torch.randn(2, 3, 8, 8)
    expected = exact(model, x)
    assert_near(optimize_for_inference(copy.deepcopy(model).double())(x), expected)
    assert_near(optimize_for_inference(nn.SyncBatchNorm.convert_sync_batchnorm(model))(x), expected)


@pytest.mark.cpu_kernels
def test_a_call_is_one_op_and_allocates_only_its_result():
    fast, x = optimize_for_inference(create()), torch.randn(1, 3, 32, 32)
    fast(x)
    with OpLog() as log:
        fast(x)
    ops = [name.split("::")[1] for name in log.names if "detach" not in name]
    assert ops == ["new_empty", "cpu_network"]


@pytest.mark.cpu_kernels
@pytest.mark.usefixtures("_bfloat16_inference")
def test_bfloat16_is_used_where_the_processor_has_it():
    model, x = create(), torch.randn(1, 3, 32, 32)
    halves = optimize_for_inference(model, dtype=torch.bfloat16)
    assert halves.dtype == torch.bfloat16
    assert not torch.equal(halves(x), optimize_for_inference(model)(x))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("dtype", "isa"), [(torch.bfloat16, "baseline"), (torch.float16, None)], ids=str
)
def test_a_type_that_the_processor_lacks_is_float32(dtype, isa):
    model, x = create(**TINY), torch.randn(1, 3, 8, 8)
    with backend.using_instruction_set(isa or backend.instruction_set()):
        halves = optimize_for_inference(model, dtype=dtype)
        assert halves.dtype == torch.float32
        assert torch.equal(halves(x), optimize_for_inference(model)(x))


def test_plain_pytorch_takes_nothing_from_the_host_that_a_graph_could_not_hold():
    x = torch.randn(1, 3, 8, 8)
    with using_backend("reference"):
        fast = optimize_for_inference(create(**TINY))
        with OpLog() as log:
            fast(x)
    assert "aten::gather" in log.names
    assert not {"aten::lift_fresh", "aten::_local_scalar_dense"} & {*log.names}


def test_without_kernels_it_is_plain_pytorch():
    model, x = create(**TINY), torch.randn(2, 3, 8, 8)
    with using_backend("reference"), OpLog() as log:
        assert_near(optimize_for_inference(model)(x), exact(model, x))
    assert not any("lit_shift" in name for name in log.names)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: prune.l1_unstructured(m.stages[0][1].conv2, "weight", 0.5),
            "0.1.conv2: it is h",
        ),
        (lambda m: m.stages[1].register_forward_hook(print), "stages.1: it is hooked"),
        (lambda m: m.register_forward_pre_hook(print), "the model: it is hooked"),
        (lambda m: setattr(m.stages[0][0], "act1", nn.GELU()), "it is a GELU, where ReLU"),
        (lambda m: setattr(m.stages[1][0], "shortcut", nn.MaxPool2d(2)), "its shortcut"),
        (lambda m: setattr(m.stem.conv, "padding", (0, 0)), "not a plain 3×3"),
        (lambda m: setattr(m.stem.bn, "running_var", None), "no running statistics"),
        (lambda m: m.to("meta"), "no weights"),
    ],
)
def test_a_changed_model_is_refused_by_the_layers_name(change, message):
    change(model := create(**TINY))
    with pytest.raises(ValueError, match=message):
        optimize_for_inference(model)


@pytest.mark.parametrize("name", ["test_resnet", "mobilenet_cifar_32"])
def test_other_networks_are_refused(name):
    with pytest.raises(ValueError, match=r"built on shifts|where AddressBlock"):
        optimize_for_inference(timm.create_model(name))


def test_misuse_gets_its_cause():
    model = create(**TINY)
    fast, x = optimize_for_inference(model), torch.randn(1, 3, 8, 8)
    for bad in (x[0], x[:, :2], x[:, :, :0]):
        with pytest.raises(ValueError, match=r"shape \[batch, 3, height, width\]"):
            fast(bad)
    for call, message in [
        (lambda: fast(x.byte()), "floating-point images, got torch.uint8"),
        (lambda: fast(x.to("meta")), "images are on meta"),
        (lambda: optimize_for_inference(model, dtype=torch.uint8), "dtype must be"),
        (lambda: torch.jit.trace(fast, x), "the model itself"),
        (fast.state_dict, "save or copy the model"),
        (lambda: pickle.dumps(fast), "save or copy the model"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert nn.Sequential(fast).state_dict() == {}
