import os
import re
import subprocess
import sys

import torch

from tests.support.requirements import missing

MANY_LENGTHS_THEN_THE_LAST_AND_THE_FIRST = """
import torch
from greenroom.serving.memory import keep_few_kernels
keep_few_kernels()
weight = torch.ones(16, 16).to_mkldnn()
for rows in [*range(1, 201), 200, 1]:
    torch._C._nn.mkldnn_linear(torch.ones(rows, 16).to_mkldnn(), weight)
"""


def test_onednn_keeps_a_recent_kernel_and_forgets_an_old_one(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        missing("needs a build of torch with oneDNN")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    log = subprocess.check_output(
        [sys.executable, "-c", MANY_LENGTHS_THEN_THE_LAST_AND_THE_FIRST],
        env={**os.environ, "ONEDNN_VERBOSE": "profile_create"},
        text=True,
    )
    assert re.findall(r"create:cache_(\w+),cpu,inner_product", log)[-2:] == ["hit", "miss"]
