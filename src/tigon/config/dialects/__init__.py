"""Other trainers' arguments, as tables that translate them to Tigon's keys. The guide is docs/dialects.md."""
