"""transformers' Trainer normalises an accelerated model's loss as it does the stock model's."""

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

from support.accelerated import accelerated
from support.bounds import assert_matches
from support.chats import mixed_chats, unevenly_labelled_chats
from support.families import build
from support.hosts.layouts import padded
from support.hosts.trainer_cases import OrderedTrainer
from support.reference import gradients_of, mixed_reference, run_stock
from tigon.models.patch.early_loss import EarlyLoss

TWO_FAMILIES = pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])


class GradientRecorder(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({name: gradient.clone() for name, gradient in gradients_of(model).items()})


def make_trainer(model, folder, chats, **settings):
    arguments = TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        num_train_epochs=1,
        learning_rate=0,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        **settings,
    )
    return OrderedTrainer(model, arguments, data_collator=padded, train_dataset=chats, eval_dataset=chats)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "checkpointing"), [(1, False), (2, False), (2, True), (4, False)])
@TWO_FAMILIES
def test_accumulation_does_not_change_loss_or_gradients(family, batch_size, checkpointing, tmp_path):
    model, chats = build(family), unevenly_labelled_chats(family, [1, 3, 9, 27, 2, 11])
    references = [run_stock(model, window) for window in (chats[:4], chats[4:])]
    model.accepts_loss_kwargs = True  # The multimodal classes say that they do not.
    trainer = make_trainer(
        accelerated(model),
        tmp_path,
        chats,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=4 // batch_size,
        gradient_checkpointing=checkpointing,
    )
    trainer.add_callback(recorder := GradientRecorder())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for loss, gradients, reference in zip(losses, recorder.steps, references, strict=True):
        assert_matches(loss, gradients, reference)


@TWO_FAMILIES
def test_a_step_is_normalised_as_it_is_without_tigon(family, tmp_path):
    chats, runs = unevenly_labelled_chats(family, [1, 3, 9, 27, 2, 11]), []
    for model in (build(family), accelerated(build(family))):
        trainer = make_trainer(
            model, tmp_path, chats, per_device_train_batch_size=1, gradient_accumulation_steps=4
        )
        trainer.add_callback(recorder := GradientRecorder())
        trainer.train()
        runs.append((trainer.state.log_history[-1]["train_loss"], recorder.steps))
    torch.testing.assert_close(runs[1], runs[0], rtol=1e-4, atol=2e-5)


@TWO_FAMILIES
def test_evaluation_gives_stocks_loss(family, tmp_path):
    trainer = make_trainer(accelerated(build(family)), tmp_path, mixed_chats(family))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mixed_reference(family).loss, rel=1e-5)


@TWO_FAMILIES
def test_the_check_for_nan_reads_the_copy_on_the_host(family, tmp_path, monkeypatch):
    chats, answers = unevenly_labelled_chats(family, [1, 3]), []
    trainer = make_trainer(accelerated(build(family)), tmp_path, chats, per_device_train_batch_size=1)
    step = trainer.training_step

    def checked_step(*arguments):
        loss = step(*arguments)
        answers.append(type(torch.isinf(loss)))
        return loss

    monkeypatch.setattr(trainer, "training_step", checked_step)
    trainer.train()
    assert answers == [EarlyLoss] * 2
