"""`tigon train`: one run, from its config to the saved model.

`run.train` is the entry point. It calls `setup.prepare` to build the model, the data and the training step,
and then `Trainer.train`, which is the training loop. `async_save` and `resume` write and read its
checkpoints.
"""
