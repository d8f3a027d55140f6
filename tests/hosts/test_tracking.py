"""The real MLflow and SwanLab clients get a run's log, in stores on the local disk."""

import sqlite3
import struct
from contextlib import closing

from support.hosts.environments import environment
from support.runs import trainer_state

SECRET = "hf_not_a_real_token"


def test_mlflow_and_swanlab_get_the_log_and_no_secret(runs, tmp_path):
    config = runs.config(max_steps=4, val_size=2, eval_on_start=True, eval_strategy="steps", run_name="cub")
    stores = tmp_path / "stores"
    stores.mkdir()
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{stores}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "SWANLAB_MODE": "offline",
        "SWANLAB_LOG_DIR": str(stores / "swanlab"),
        "HOME": str(tmp_path),
    }
    command = ("tigon", "train", config, "report_to=mlflow,swanlab", f"hub_token={SECRET}")
    output = environment("tracking").run(*command, cwd=tmp_path, settings=variables)
    assert "not reported" not in output, output

    log = trainer_state(tmp_path / "out")["log_history"]
    with closing(sqlite3.connect(stores / "mlflow.db")) as store:
        assert store.execute("select name, status from runs").fetchall() == [("cub", "FINISHED")]
        assert dict(store.execute("select key, value from params"))["max_steps"] == "4"
        for name in ("loss", "eval_loss"):
            stored = store.execute("select step, value from metrics where key = ? order by step", [name])
            assert stored.fetchall() == [(entry["step"], entry[name]) for entry in log if name in entry]

    (records,) = (stores / "swanlab").rglob("*.swanlab")
    for entry in log:  # Its records are protocol buffers, which hold a number as a double.
        name, tag = ("loss", b"train/loss") if "loss" in entry else ("eval_loss", b"eval/loss")
        assert tag in records.read_bytes() and struct.pack("<d", entry[name]) in records.read_bytes()
    assert not [path for path in stores.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
