"""What a local job, service or engine inherits of its starter's environment.

A service reads what strangers send, and an engine runs on a stranger's weights, so each gets only the secrets
that it uses.
"""

import os
import re
from pathlib import Path
from typing import Literal

Kind = Literal["job", "service", "engine"]

# Each may hold a path relative to where the user was.
_PATHS = ("HF_HOME", "HF_HUB_CACHE", "PREFECT_HOME", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
_SECRET_NAME = re.compile(
    r"^(AWS|PREFECT|GREENROOM)_|^(KUBECONFIG|PGPASSFILE)$|SECRET|PASSWORD|PASSWD|CREDENTIAL"
    r"|(^|_)(\w*TOKEN|(API)?KEYS?|AUTH|PASS|PAT|DSN)(_|$)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_USED = {
    # It downloads, uploads and reports. `PREFECT__` would tie it to its starter's run.
    "job": re.compile(r"(HF|HUGGING_FACE|AWS)_.*|PREFECT_[^_].*|.*_(PROXY|proxy)"),
    # It may have to fetch its reward model, for which it is handed the Hub's token apart.
    "service": re.compile(r"GREENROOM_REWARD_KEY|.*_(PROXY|proxy)"),
    "engine": re.compile(r"(?!)"),
}


def environment_of(kind: Kind, home: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _USED[kind].fullmatch(name) or not (_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }
    for name in filter(inherited.get, _PATHS):
        inherited[name] = str(Path(inherited[name]).expanduser().absolute())
    return inherited | {"GREENROOM_HOME": str(home), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
