"""Uploading a model's shards to S3: Greenroom's store beside rclone, to the same SeaweedFS.

    python -m benchmarks.upload [--gigabytes 4] [--shards 1] [--rounds 1]

Each is timed as a whole process, in turns. Needs `weed` and `rclone` on PATH. Exit status 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from greenroom.formats.units import format_bytes
from tests.support.seaweed import new_bucket, running_seaweed

MOST_RATIO, MOST_MEMORY = 1.2, 1e9

_OURS = """
import sys
from pathlib import Path
from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.artifact import upload_checked
store = open_store(Settings(store={"type": "s3", "endpoint_url": sys.argv[1], "bucket": sys.argv[2]}))
for path in sorted(Path(sys.argv[3]).iterdir()):
    upload_checked(store, path, "weights")
"""


def commands(url, bucket, folder):
    rclone = [
        "rclone",
        "copy",
        "--config=",
        "--s3-provider=SeaweedFS",
        "--s3-env-auth",
        f"--s3-endpoint={url}",
    ]
    places = [folder, f":s3:{bucket}/weights"]
    return {
        "greenroom": [sys.executable, "-c", _OURS, url, bucket, folder],
        "rclone": [*rclone, *places],
        "rclone, our part size and count": [
            *rclone,
            "--s3-chunk-size=16M",
            "--s3-upload-concurrency=16",
            *places,
        ],
    }


def measure(command, environment):
    """Seconds, and peak memory in bytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write_shards(folder, total, count):
    folder.mkdir()
    for number in range(count):
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.writelines(os.urandom(10**7) for _ in range(total // count // 10**7))
    return sum(path.stat().st_size for path in folder.iterdir())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    # In memory where that can be, so that the disk does not set the pace for all alike.
    has_room = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 3e9 * options.gigabytes
    runs = {}
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None) as name:
        shards, data = Path(name, "shards"), Path(name, "server")
        data.mkdir()
        with running_seaweed(data) as server:
            total = write_shards(shards, int(options.gigabytes * 1e9), options.shards)
            environment = os.environ | server.environment | {"AWS_EC2_METADATA_DISABLED": "true"}
            for tool in list(commands("", "", "")) * options.rounds:
                bucket = new_bucket(server).name
                server.client.create_bucket(Bucket=bucket)
                server.client.put_object(Bucket=bucket, Key="warm", Body=b"warm" * 1000)
                took, peak = measure(commands(server.url, bucket, shards)[tool], environment)
                runs.setdefault(tool, []).append((took, peak))
                print(f"{tool}: {took:.1f} s, {format_bytes(peak)}", file=sys.stderr)
                stored = server.client.list_objects_v2(Bucket=bucket)["Contents"]
                assert sum(entry["Size"] for entry in stored if entry["Key"] != "warm") == total
                server.client.delete_bucket(Bucket=bucket)  # SeaweedFS drops a bucket with all that is in it.

    seconds = {tool: statistics.median(time for time, _ in found) for tool, found in runs.items()}
    memory = {tool: max(peak for _, peak in found) for tool, found in runs.items()}
    print(f"{format_bytes(total)} in {options.shards} file(s)")
    for tool, found in runs.items():
        each = ", ".join(f"{time:.1f}" for time, _ in found)
        print(f"{tool:<32} {seconds[tool]:5.1f} s ({each})  {format_bytes(memory[tool])}")
    ratio = seconds.pop("greenroom") / min(seconds.values())
    print(f"{ratio:.2f} times the faster rclone; the target is {MOST_RATIO}, in {format_bytes(MOST_MEMORY)}")
    return ratio > MOST_RATIO or memory["greenroom"] > MOST_MEMORY


if __name__ == "__main__":
    sys.exit(main())
