"""Running a model through Tigon."""

import tigon
from support.hosts.layouts import on
from support.reference import gradients_of
from tigon.models.batch import Sample, pack_samples


def accelerated(model, device="cpu"):
    tigon.accelerate(model.to(device))
    return model


def loss_and_gradients(model, inputs, **options):
    """One forward and backward pass, on the model's device."""
    loss = model(**on(model.device, inputs), **options).loss
    loss.backward()
    return loss.detach(), gradients_of(model)


def enable_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})


def samples_of(chats):
    return [Sample(chat.input_ids, chat.labels, **chat.media) for chat in chats]


def pack(chats, config):
    return pack_samples(samples_of(chats), config)
