"""One run over two CPU processes, through Accelerate."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from debias_nli import load_run, run

# 129 pairs leave a last batch of one, so the second process has to sit it out.
OPTIONS = {"train_rows": 129, "batch_size": 32, "epochs": 2, "dim": 8, "probe_rows": 0, "precision": "fp32"}
OPTIONS |= {"optimizer": "sgd", "learning_rate": 0.5, "schedule": "plateau", "clip": 5, "adversaries": 2}
METHOD = "adversarial+poe-reweight"


@pytest.mark.slow
def test_two_processes_train_the_model_that_one_does(tmp_path):
    pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    launch["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [Path(sys.executable).with_name("debias-nli"), "run", "--distributed", "--device=cpu", "--out=run"]
    processes = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        variables = os.environ | launch | {"RANK": rank, "LOCAL_RANK": rank}
        words = [*command, "--methods", METHOD, *flags]
        processes.append(subprocess.Popen(words, cwd=tmp_path / rank, env=variables, stdout=subprocess.PIPE))
    try:
        alone = run(methods=METHOD, out=tmp_path / "alone", device="cpu", **OPTIONS)
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert printed[0] and not printed[1] and not list((tmp_path / "1").iterdir())
    shared = load_run(tmp_path / "0" / "run")
    torch.testing.assert_close(shared.model(METHOD).model.state_dict(), alone.model(METHOD).model.state_dict())
    pd.testing.assert_frame_equal(*(result.history.drop(columns="seconds") for result in (shared, alone)), atol=1e-3)
