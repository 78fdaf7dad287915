import copy
import inspect
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from lit_shift import swap_head, targets
from lit_shift.wta.head import heads_in

CLASSES = 43
TEXT = {"vocab_size": CLASSES, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
LLAMA = {**TEXT, "intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
BART = {"vocab_size": CLASSES, "d_model": 16, "pad_token_id": 1, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}


def build(family, config):
    kind = getattr(transformers, family)
    return kind(kind.config_class(**config))


def language_model(**settings):
    return swap_head(build("GPT2LMHeadModel", TEXT), **settings)


def hashed_call(model, *args, **kwargs):
    """Checks that the call hashes, and that each class that its loss favours has an exact logit."""
    (head,) = heads_in(model).values()
    seen, calls = head.samples_seen, []
    with head.register_forward_hook(lambda _, args, logits: calls.append((args[0], logits))):
        loss = model(*args, **kwargs)[0]
    ((features, logits),) = calls
    logits.retain_grad()
    loss.backward()
    exact, favoured = F.linear(features, head.weight, head.bias), logits.grad < 0
    assert favoured.any() and head.samples_seen == seen + logits[..., 0].numel()
    torch.testing.assert_close(logits[favoured], exact[favoured])
    assert head.target_scope.targets is None and not head.target_scope.in_model_loss
    assert not (head._forward_pre_hooks or head._forward_hooks)


@pytest.mark.parametrize(
    ("family", "config", "shape"),
    [
        ("GPT2LMHeadModel", TEXT, (2, 9)),  # shifts in its loss_function
        ("GPT2DoubleHeadsModel", TEXT, (2, 9)),  # shifts by hand
        ("BartForCausalLM", BART, (2, 9)),  # is causal, and does not shift
        ("BertForMaskedLM", TEXT, (2, 9)),
        ("BartForConditionalGeneration", BART, (2, 5)),  # adds a bias of zeros
        ("T5ForConditionalGeneration", {**BART, "num_layers": 1, "d_ff": 8}, (2, 5)),
        ("WhisperForConditionalGeneration", {**BART, "max_source_positions": 4}, (2, 5)),
        ("BertForTokenClassification", {**TEXT, "num_labels": CLASSES}, (2, 9)),
        ("BertForSequenceClassification", {**TEXT, "num_labels": CLASSES}, (2, 1)),
        ("GPT2ForSequenceClassification", {**TEXT, "num_labels": CLASSES, "pad_token_id": 0}, (2,)),
    ],
)
def test_the_labels_reach_the_head_as_the_loss_aligns_them(family, config, shape):
    model, labels = swap_head(build(family, config), num_active=4), torch.randint(CLASSES, shape)
    labels.view(-1)[0] = -100
    inputs = torch.randn(2, 80, 8) if "Whisper" in family else torch.randint(CLASSES, (2, 9))
    hashed_call(model, inputs, labels=labels)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_each_way_to_pass_labels():
    model = swap_head(build("LlamaForCausalLM", LLAMA), num_active=4)
    model.gradient_checkpointing_enable()
    tokens, others = torch.randint(CLASSES, (2, 2, 9))
    place = list(inspect.signature(model.forward).parameters).index("labels")
    hashed_call(model, tokens, *[None] * (place - 1), others)
    hashed_call(model, tokens, labels=tokens, shift_labels=others, return_dict=False)
    hashed_call(model, tokens, labels=others[:, -3:], logits_to_keep=3, num_items_in_batch=7)
    hashed_call(model, tokens, labels=tokens, shift_labels=others[:, 5:].clone(), logits_to_keep=4)
    for ignored in (-1, 5, 255):
        labels = tokens.masked_fill(others < 20, ignored)
        hashed_call(model, tokens, labels=labels, ignore_index=ignored)


class Adapter(nn.Module):
    """Calls `forward` directly, as PEFT does."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model.forward(*args, **kwargs)


def test_wrappers_and_copies_hash_with_their_own_heads():
    model, tokens = language_model(num_active=4), torch.randint(CLASSES, (2, 9))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        hashed_call(each, tokens, labels=tokens)
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica and not model.lm_head.samples_seen
    hashed_call(Adapter(model), tokens, labels=tokens)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_inside_the_head_leaves_no_labels_behind(error):
    def fail(*_):
        raise error

    model, tokens = language_model(num_active=4), torch.randint(CLASSES, (2, 9))
    with model.lm_head.register_forward_pre_hook(fail), pytest.raises(error):
        model(tokens, labels=tokens)
    hashed_call(model, tokens, labels=tokens.flip(1))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Gemma2ForCausalLM", {**LLAMA, "final_logit_softcapping": 2.0}),
        ("GraniteForCausalLM", {**LLAMA, "logits_scaling": 8.0}),
        ("BartForConditionalGeneration", {**BART, "dropout": 0.0}),
    ],
)
def test_a_model_that_alters_its_logits_trains_densely_and_says_so_once(family, config):
    model, tokens = build(family, config), torch.randint(CLASSES, (2, 9))
    getattr(model, "final_logits_bias", torch.empty(0)).normal_()
    expected = model(tokens, labels=tokens).loss
    swap_head(model, num_active=4)
    with pytest.warns(UserWarning, match="a scale, a cap or a bias") as said:
        losses = [model(tokens, labels=tokens).loss for _ in range(2)]
    assert losses == [expected, expected] and len(said) == 1 and not model.lm_head.samples_seen


@pytest.mark.cpu_kernels
def test_trainer_hashes_unless_it_withholds_the_labels(tmp_path):
    def train(**options):
        model = language_model(num_active=8).eval()
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"max_steps": 8, "learning_rate": 0.02, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return trainer.evaluate(data)["eval_loss"], model.lm_head.samples_seen

    data = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 4
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not hashing")
        loss, seen = train()
    assert loss < 2.5 and seen == 8 * 4 * 9  # from ln 43 = 3.76
    with pytest.warns(UserWarning, match="label_smoothing_factor"):
        assert train(label_smoothing_factor=0.1)[1] == 0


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


@torch.no_grad()
def test_a_loss_on_given_labels_is_exact_in_eval_mode():
    model, tokens = language_model(num_active=3).eval(), torch.randint(CLASSES, (2, 9))
    expected = model(tokens, labels=tokens)
    swap_head(model, exact_eval=False)
    assert model.forward.__wrapped__.__self__ is model  # wrapped once
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each(tokens, labels=tokens).loss == expected.loss
        with pytest.raises(ValueError, match="batch_size"):
            each(tokens, labels=tokens[:, :4])
        assert (torch.isclose(each(tokens).logits, expected.logits, atol=1e-5).sum(2) == 3).all()


def without_labels(model, tokens):
    model(tokens)


def own_labels(model, tokens):
    model(tokens, labels=tokens)


def with_a_cache(model, tokens):
    model(tokens, transformers.DynamicCache(), labels=tokens)


def with_another_loss(model, tokens):
    """As CTC's, whose labels are fewer than the positions."""
    model.loss_function = lambda logits, *_, **__: logits.sum()
    model(tokens, labels=tokens[:, :4])


def with_floats(model, tokens):
    model.loss_function = lambda logits, *_, **__: logits.sum()
    model(tokens, labels=tokens.float())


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
        (without_labels, True, 3, "without `labels`.*label_smoothing_factor"),
        (own_labels, False, 3, "eval mode"),
        (own_labels, True, None, "too few"),
        (with_a_cache, True, 3, "given a cache"),
        (with_another_loss, True, 3, r"shape \[2, 4\] do not line up with its \[2, 9\] rows"),
        (with_floats, True, 3, "not class indices"),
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
    assert len(said()) == 1 and re.search(reason, said()[0]) and not model.lm_head.samples_seen
