"""`tigon.Trainer` and `tigon train`: one run, from its config to the saved model.

`trainer.Trainer` is the entry point, and `run.train` is its `train`. That calls `setup.prepare` to build the
model, the data and the training step, and then runs the `loop`. `async_save` and `resume` write and read its
checkpoints.
"""
