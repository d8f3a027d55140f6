"""Prompts for the small models, and what stock transformers makes of their completions."""

import torch

from support.chats import Chat
from support.hosts.layouts import one_row, without
from tigon.generate.requests import Prompt
from tigon.models.batch import Sample


def sample_of(chat):
    return Sample(chat.input_ids, chat.labels, **chat.media)


def prompts_of(chats, seed=0):
    return [Prompt(sample_of(chat), (seed, index)) for index, chat in enumerate(chats)]


def stock_log_softmax(stock, chat, tokens, temperature=1.0):
    """[tokens, vocabulary], before each of `tokens`. Those are text, whatever their ids."""
    sampled = tokens.long()
    ids = torch.cat([chat.input_ids, torch.zeros_like(sampled)])

    def embed_sampled_tokens(table, _, rows):
        return torch.cat([rows[:, : len(chat)], table.weight[sampled][None]], 1) if rows.dim() == 3 else rows

    with stock.get_input_embeddings().register_forward_hook(embed_sampled_tokens):
        logits = stock(**without(one_row([Chat(ids, ids, chat.media)]), "labels"), use_cache=False).logits
    return (logits[0, len(chat) - 1 : -1].double() / temperature).log_softmax(-1)


def stock_log_probs(stock, chat, tokens, temperature=1.0):
    return stock_log_softmax(stock, chat, tokens, temperature).gather(1, tokens.long()[:, None])[:, 0]
