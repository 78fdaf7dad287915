import copy
from functools import partial

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch import nn

from lit_shift import HashedAdamW, swap_head
from lit_shift.wta.head import heads_in
from tests.support import profiled_ops

pytestmark = pytest.mark.filterwarnings("error:.*compute all its logits")
CLASSES = 43
TEXT = {"vocab_size": CLASSES, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
LLAMA = {**TEXT, "intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
BART = {"vocab_size": CLASSES, "d_model": 16, "pad_token_id": 1, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}


def build(family, config):
    kind = getattr(transformers, family)
    return kind(kind.config_class(**config))


@pytest.mark.parametrize(
    ("family", "config", "shape"),
    [
        ("LlamaForCausalLM", LLAMA, (2, 9)),
        ("Qwen3ForCausalLM", LLAMA, (2, 9)),
        ("Gemma2ForCausalLM", {**LLAMA, "final_logit_softcapping": 0.2}, (2, 9)),
        ("CohereForCausalLM", {**LLAMA, "logit_scale": 8.0}, (2, 9)),
        ("GraniteForCausalLM", {**LLAMA, "logits_scaling": 0.1}, (2, 9)),
        ("GPT2LMHeadModel", TEXT, (2, 9)),
        ("GPT2DoubleHeadsModel", TEXT, (2, 9)),  # slices its logits
        ("BertForMaskedLM", TEXT, (2, 9)),
        ("BartForConditionalGeneration", BART, (2, 5)),  # adds a bias
        ("T5ForConditionalGeneration", {**BART, "num_layers": 1, "d_ff": 8}, (2, 5)),
        ("WhisperForConditionalGeneration", {**BART, "max_source_positions": 4}, (2, 5)),
        ("BertForSequenceClassification", {**TEXT, "num_labels": CLASSES}, (2, 1)),
        ("GPT2ForSequenceClassification", {**TEXT, "num_labels": CLASSES, "pad_token_id": 0}, (2,)),
    ],
)
def test_with_every_class_active_a_model_has_the_dense_loss_and_gradients(family, config, shape):
    dense, labels = build(family, config), torch.randint(CLASSES, shape)
    getattr(dense, "final_logits_bias", torch.empty(0)).normal_()
    labels.view(-1)[0], found = -100, []
    inputs = torch.randn(2, 80, 8) if "Whisper" in family else torch.randint(1, CLASSES, (2, 9))
    model = swap_head(copy.deepcopy(dense), num_active=CLASSES)
    for each in (model, dense):
        torch.manual_seed(1)
        (output := each(inputs, labels=labels)).loss.backward()
        found.append([output.loss, [p.grad for p in each.parameters()], output.logits])
    (head,) = heads_in(model).values()
    assert head.samples_seen and "forward" not in vars(model)
    with pytest.warns(UserWarning, match="compute all its logits"):
        torch.testing.assert_close(*([*own[:2], own[2] + 0] for own in found))


def trained(kind, model, folder, data, **options):
    """The trainer, after eight steps of four rows."""
    optimizer, further = options.pop("optimizer", None), options.pop("further", {})
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"max_steps": 8, "learning_rate": 0.02, "save_strategy": "no", "use_cpu": True}
    config = trl.SFTConfig if kind is trl.SFTTrainer else transformers.TrainingArguments
    trainer = kind(
        model,
        config(folder, **options),
        train_dataset=data,
        optimizers=(optimizer, None),
        **further,
    )
    if kind is trl.SFTTrainer:
        trainer.compute_loss = partial(transformers.Trainer.compute_loss, trainer)
    trainer.train()
    return trainer


ROWS = [{"input_ids": list(range(1, 10)), "labels": list(range(1, 10))}] * 4


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.1}, {"bf16": True, "gradient_checkpointing": True}]
)
def test_trainer_hashes_and_its_clipping_leaves_the_gradient_in_factors(options, tmp_path):
    model = swap_head(build("LlamaForCausalLM", LLAMA), num_active=8).eval()
    with profiled_ops() as log:
        trainer = trained(
            transformers.Trainer,
            model,
            tmp_path,
            ROWS,
            optimizer=HashedAdamW(model, 0.02),
            **options,
        )
    assert model.lm_head.samples_seen == 8 * 4 * (8 if "label_smoothing_factor" in options else 9)
    assert log.count("lit_shift_kernels::sparse_adamw") == 8
    assert "lit_shift_kernels::sparse_weight_grad" not in log
    assert trainer.evaluate(ROWS)["eval_loss"] < 3  # from ln 43 = 3.76


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
@pytest.mark.parametrize("swapped_first", [True, False])
def test_lora(saved, swapped_first, tmp_path):
    model, swap = build("LlamaForCausalLM", LLAMA), partial(swap_head, num_active=8)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], modules_to_save=saved
    )
    model = (
        peft.get_peft_model(swap(model), config)
        if swapped_first
        else swap(peft.get_peft_model(model, config))
    )
    trained(transformers.Trainer, model, tmp_path, ROWS)
    assert sum(head.samples_seen for head in heads_in(model).values()) == 8 * 4 * 9
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.cpu_kernels
def test_sft_trainer_hashes_with_the_documented_line(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, unk_token="<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    model, data = (
        swap_head(build("LlamaForCausalLM", LLAMA), num_active=8),
        datasets.Dataset.from_list(ROWS),
    )
    further = {"processing_class": tokenizer, "eval_dataset": data}
    trainer = trained(trl.SFTTrainer, model, tmp_path, data, bf16=False, further=further)
    assert model.lm_head.samples_seen == 8 * 4 * 9 and trainer.evaluate()["eval_loss"] < 3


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
    assert model.get_submodule(path)._is_hf_initialized
    model(tokens, labels=tokens).loss.backward()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        kind.from_pretrained(tmp_path)(tokens).logits, model.eval()(tokens).logits
    )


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
