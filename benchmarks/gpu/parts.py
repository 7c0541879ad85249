"""The parts, in the order in which they run, and the time that each can count on.

A part also gets what those before it have left over. The budgets are about twice what arithmetic gives for an H100
with 16 cores: 45 TFLOP/s in float32, 10 microseconds to launch a kernel, and 1 GB/s to write a generated model.
"""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    # In this package, as `module.function`. It takes a `Bench` and the arguments, and yields rows.
    function: str
    seconds: float
    arguments: tuple = ()
    # Greenroom's dependencies that a machine with only torch and transformers lacks.
    needs: tuple[str, ...] = ()


PARTS = (
    # Loading torch and CUDA from a cold disk.
    Part("machine", "bench.describe", 50),
    Part("`s0`", "quantizer.check", 25, ("s0",)),
    Part("`fp8`", "quantizer.check", 20, ("fp8",)),
    Part("`q4`", "quantizer.check", 30, ("q4",)),
    Part("engine", "engine.check", 30),
    Part("engine", "engine.check_quantized", 20, needs=("compressed_tensors",)),
    Part("fit", "engine.check_fit", 15),
    Part("fit", "engine.check_loss", 15, needs=("pydantic", "scipy", "sqlalchemy")),
    Part("judge", "classifiers.check_judge", 15),
    Part("reward training", "classifiers.check_training", 20),
    # 25 s to write 24 GB, 3 runs of 10 s, and 20 s for the damage.
    Part("8 bits", "quantizer.time_8_bits", 140),
    # 7 s to write 7 GB, 5 s to load it, and 400 passes of 30 ms.
    Part("engine", "engine.time", 50),
    # 2 s to write 1.6 GB, and 3 s for 100,000 tokens.
    Part("judge", "classifiers.time_judge", 20),
    # 88 steps of 60 ms, and 3 s to read the pairs, twice.
    Part("reward training", "classifiers.time_training", 25),
    # 10 s to write 10 GB, and 5 blocks of 7 s. It comes last, to spend all that is left on the whole model.
    Part("`q4`", "quantizer.time_4_bits", 90),
)
