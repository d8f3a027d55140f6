"""AdamW, its master weights and its learning-rate schedules."""
