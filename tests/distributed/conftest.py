import os

import pytest

from tests.fakes.gpus import Host


@pytest.fixture
def on_two_nodes(spawn, tmp_path):
    """Starts autotune as a launcher would, on two fake nodes of one GPU each. Returns the GPUs and the processes."""

    def start(*arguments, **options):
        cards, tasks = [], []
        for rank in ("0", "1"):
            cards.append(Host.at(tmp_path / f"nvml-{rank}").add())
            (tmp_path / "sys" / rank).mkdir()
            node = {"FAKE_NVML": f"nvml-{rank}", "AUTOTUNE_SYSFS": f"sys/{rank}"}
            launcher = {"WORLD_SIZE": "2", "RANK": rank, "MASTER_PORT": "1", "AUTOTUNE_ADDRESS": "127.0.0.1"}
            tasks.append(spawn("-m", "autotune", *arguments, env=os.environ | node | launcher, **options))
        return cards, tasks

    return start
