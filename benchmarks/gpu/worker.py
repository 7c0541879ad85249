"""The process that runs the parts. It sends a part's rows as they come, and then `done`, `error` or `refusal`."""

import gc
import importlib
import importlib.util
import traceback
from pathlib import Path

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts import Part
from benchmarks.gpu.table import Row
from greenroom.errors import BadInputError, describe
from greenroom.system.child import channel_to_parent
from greenroom.system.devices import choose_device


def rows_of(part, bench):
    if missing := [name for name in part.needs if not importlib.util.find_spec(name)]:
        return [Row(f"`{part.function}`", f"needs {', '.join(missing)}", outcome="not run")]
    module, function = part.function.rsplit(".", 1)
    return getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(bench, *part.arguments)


def main():
    parent = channel_to_parent()
    while request := parent.receive():
        try:
            device = choose_device(request["device"])
        except BadInputError as error:
            parent.send(refusal=str(error))
            continue
        bench = Bench(device, Path(request["folder"]), request["is_small"], request["deadline"])
        try:
            for row in rows_of(Part(*request["part"]), bench):
                parent.send(row=row)
            gc.collect()
            torch.cuda.empty_cache()
        except Exception as error:
            traceback.print_exc()
            parent.send(error=describe(error)[:300])
        else:
            parent.send(done=True)


if __name__ == "__main__":
    main()
