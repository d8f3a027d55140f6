"""Chat templates, which turn a chat into token ids and loss weights."""
