import copy
import pickle
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.nn.utils import prune

from lit_shift import HashedSGD, WTAHashHead, swap_head, targets
from lit_shift.wta.head import heads_in

CLASSES = 43
TEXT = {"vocab_size": CLASSES, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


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


@pytest.mark.filterwarnings("ignore:.*averages its two classifiers")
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
    with targets(model, y):
        outputs = model(x)
    sum(F.cross_entropy(o, y) for o in (outputs if kind == "inception" else [outputs])).backward()
    optimizer.step()
    for head, old in zip(heads, before, strict=True):
        assert (
            0 < (head.weight != old).flatten(1).any(1).sum() <= (32 if kind == "squeezenet" else 8)
        )
        assert head.to_linear().weight is head.weight


@pytest.mark.parametrize(
    ("family", "config", "path"),
    [
        ("GPT2LMHeadModel", "GPT2Config", "lm_head"),
        ("BertForMaskedLM", "BertConfig", "cls.predictions.decoder"),
    ],
)
def test_language_models_keep_their_tie_and_save_as_dense(family, config, path, tmp_path):
    kind = getattr(transformers, family)
    model, tokens = kind(getattr(transformers, config)(**TEXT)), torch.randint(CLASSES, (2, 9))
    swap_head(model, num_active=5)
    assert model.get_submodule(path).weight is model.get_input_embeddings().weight
    assert list(heads_in(model)) == [path]
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100) if path == "lm_head" else tokens
    with targets(model, labels):
        model(tokens, labels=tokens).loss.backward()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        kind.from_pretrained(tmp_path)(tokens).logits, model.eval()(tokens).logits
    )


@pytest.mark.cpu_kernels
def test_unshifted_labels_of_a_causal_model_are_an_error():
    model = swap_head(transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)), num_active=3)
    tokens = torch.randint(CLASSES, (2, 9))
    with targets(model, tokens), pytest.raises(ValueError, match="shifted labels"):
        model(tokens, labels=tokens).loss.backward()


def test_a_hugging_face_classifier_inside_a_wrapper():
    inner = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**TEXT))
    model = swap_head(nn.ModuleDict({"net": inner, "criterion": nn.CrossEntropyLoss()}))
    assert list(heads_in(model)) == ["net.classifier.out_proj"]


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
    ("name", "classes", "further"),
    [
        ("repvit_m0_9", CLASSES, "head.l, head_dist.l"),
        ("repvit_m0_9", 384, "head.l, head_dist.l"),
        ("crossvit_9_240", 256, "0, 1"),
        ("efficientvim_m1", CLASSES, "0, 1, 2, 3"),
        ("volo_d1_224", CLASSES, "head, aux_head"),
    ],
)
def test_classifiers_whose_logits_are_added_are_refused(name, classes, further):
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    model = without_weights(name, classes)
    with pytest.raises(ValueError, match=rf"several classifiers \({further}\)"):
        swap_head(model)
    assert not heads_in(model)


def test_classifiers_with_their_own_losses_are_swapped():
    inception = swap_head(without_weights("inception_v3", aux_logits=True))
    assert list(heads_in(inception)) == ["AuxLogits.fc", "fc"]
    deit = without_weights("deit_tiny_distilled_patch16_224", depth=1)
    with pytest.warns(UserWarning, match="averages its two classifiers"):
        swap_head(deit)
    deit.set_distilled_training(True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(heads_in(swap_head(deit))) == ["head", "head_dist"]


def test_a_hidden_layer_as_wide_as_the_classes_is_no_classifier():
    config = transformers.RobertaConfig(**TEXT, num_labels=TEXT["hidden_size"])
    model = swap_head(transformers.RobertaForSequenceClassification(config))
    assert list(heads_in(model)) == ["classifier.out_proj"]


@pytest.mark.parametrize("path", [None, "lm_head", "lm_head.base_layer", "lm_head.lora_B.default"])
def test_a_classifier_in_an_adapter_is_refused(path):
    """The layout is PEFT's."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT))
    model.lm_head = nn.ModuleDict(
        {
            "base_layer": model.lm_head,
            "lora_A": nn.ModuleDict({"default": nn.Linear(16, 2)}),
            "lora_B": nn.ModuleDict({"default": nn.Linear(2, CLASSES)}),
        }
    )
    with pytest.raises(ValueError, match="adapter such as LoRA"):
        swap_head(model, path)
    assert not heads_in(model)


def test_adapters_elsewhere_and_a_trained_copy_of_the_classifier_are_no_obstacle():
    body = nn.ModuleDict({"base_layer": nn.Linear(4, 4), "lora_A": nn.Linear(4, 2)})
    copies = {"original_module": nn.Linear(4, 9), "modules_to_save": nn.Linear(4, 9)}
    model = swap_head(nn.ModuleDict({"body": body, "score": nn.ModuleDict(copies)}))
    assert list(heads_in(model)) == ["score.modules_to_save"]


@pytest.mark.parametrize("tied", [True, False])
def test_the_documented_lines_restore_the_settings(tied, tmp_path):
    kind = transformers.GPT2LMHeadModel
    model = kind(transformers.GPT2Config(**TEXT, tie_word_embeddings=tied))
    settings = swap_head(model, num_active=5, seed=3, exact_eval=False).lm_head.settings
    model.config.wta_head = model.lm_head.settings
    model.resize_token_embeddings(CLASSES + 2, mean_resizing=False)
    swap_head(model, **model.config.wta_head)
    model.save_pretrained(tmp_path)
    loaded = kind.from_pretrained(tmp_path)
    swap_head(loaded, **loaded.config.wta_head)
    for each in (model, loaded):
        assert each.lm_head.settings == settings and each.lm_head.num_classes == CLASSES + 2
        assert (each.lm_head.weight is each.get_input_embeddings().weight) == tied


def language_model(**settings):
    return swap_head(transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)), **settings)


@torch.no_grad()
def test_a_loss_on_given_labels_is_exact_in_eval_mode():
    model, tokens = language_model(num_active=3).eval(), torch.randint(CLASSES, (2, 9))
    expected = model(tokens, labels=tokens)
    swap_head(model, exact_eval=False)
    assert len(model._forward_pre_hooks) == 1
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each(tokens, labels=tokens).loss == expected.loss
        with pytest.raises(ValueError, match="batch_size"):
            each(tokens, labels=tokens[:, :4])
        assert (torch.isclose(each(tokens).logits, expected.logits, atol=1e-5).sum(2) == 3).all()


def without_labels(model, tokens):
    model(tokens, labels=tokens)


def with_labels(model, tokens):
    with targets(model, tokens):
        model(tokens)


def past_the_head(model, tokens):
    with targets(model, tokens):
        F.linear(model.transformer(tokens)[0], model.lm_head.weight)


def through_loss(model, tokens):
    model.lm_head.loss(model.transformer(tokens)[0], tokens)


@pytest.mark.parametrize(
    ("step", "training", "num_active", "reason"),
    [
        (without_labels, True, 3, "not shown the labels"),
        (without_labels, False, 3, "eval mode"),
        (with_labels, False, 3, "eval mode"),
        (through_loss, False, 3, "eval mode"),
        (with_labels, True, None, "43 classes of 16 features are too few"),
        (past_the_head, True, 3, "did not call it"),
    ],
)
def test_a_head_that_never_hashes_says_why_once(step, training, num_active, reason, recwarn):
    def said():
        return [str(w.message) for w in recwarn if "not hashing" in str(w.message)]

    warnings.simplefilter("always")
    model = language_model(num_active=num_active).train(training)
    tokens = torch.randint(CLASSES, (2, 9))
    with torch.no_grad():
        step(model, tokens)
    hashing = language_model(num_active=3)
    with_labels(hashing, tokens)
    step(hashing.train(training), tokens)
    assert not said()
    step(model, tokens)
    step(model, tokens)
    assert len(said()) == 1 and reason in said()[0]
