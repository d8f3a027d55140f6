"""Row formats: parsers that turn a stored row into a chat, a pair, a prompt or a document."""
