"""Compiling for an H100 on a machine without a GPU, and reading the optimised HLO."""

import dataclasses
import functools
import math
import re

import jax
from jax.experimental import topologies

# The figures are those of XLA's xla/backends/gpu/target_config/specs/h100_sxm.txtpb.
TARGET = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"  cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""

NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
CONTROL_FLOW = {"while", "conditional", "call"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    type: str
    line: str

    @property
    def size(self):
        """The elements of its largest result."""
        shapes = re.findall(r"\[([\d,]*)\]", self.type)
        return max((math.prod(map(int, re.findall(r"\d+", each))) for each in shapes), default=0)

    def called(self, *attributes):
        """The computations that these attributes name."""
        values = re.findall(rf"\b(?:{'|'.join(attributes)})=(\{{[^}}]*\}}|\S+)", self.line)
        return re.findall(r"%([\w.\-]+)", " ".join(values))

    @property
    def branches(self):
        """The branch of a false predicate comes first."""
        return self.called("false_computation") + self.called(
            "true_computation", "branch_computations"
        )

    @property
    def trips(self):
        """A loop's count, or None if the host must read its condition from the device."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.line)
        return known and int(known[1])


class Program:
    """A function, compiled for an H100. Only the shapes and dtypes of `args` are read."""

    def __init__(self, fn, *args, donate=()):
        sharding = jax.NamedSharding(jax.sharding.Mesh([_device()], "gpu"), jax.P())
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args
        )
        compiled = jax.jit(fn, donate_argnums=donate).lower(*shapes).compile()
        self.text, self.memory = compiled.as_text(), compiled.memory_analysis()
        self.scratch = self.memory.temp_size_in_bytes
        self.entry = re.search(r"^ENTRY %(\S+)", self.text, re.MULTILINE)[1]
        bodies = re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", self.text, re.M | re.DOTALL)
        line = re.compile(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z\-]*)\(.*", re.MULTILINE)
        self.computations = {
            name: [Instruction(found[2], found[1], found[0]) for found in line.finditer(body)]
            for name, body in bodies
        }

    def find(self, *opcodes):
        """The instructions of these kinds, anywhere."""
        everything = (each for body in self.computations.values() for each in body)
        return [each for each in everything if each.opcode in opcodes]

    def matmul_flops(self):
        """Those of its dots and its calls of cuBLAS, each counted once."""
        total = 0
        for each in self.find("dot", "custom-call"):
            summed = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[}\]]', each.line)
            if summed:
                left = re.search(rf"{each.opcode}\((%[^,]+)", each.line)[1]
                shape = _first_shape(self.text.split(f" {left} = ")[1])
                terms = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", summed[1]))
                total += 2 * terms * math.prod(_first_shape(each.type))
        return total

    def usual_path(self, name=None):
        """The instructions that run, outside fusions, when every predicate is false."""
        for each in self.computations[name or self.entry]:
            yield each
            if each.opcode in CONTROL_FLOW:
                for inner in each.called("body", "condition", "to_apply") + each.branches[:1]:
                    yield from self.usual_path(inner)

    def waits(self):
        """The places on the usual path where the host waits for a predicate from the device."""
        return [
            each
            for each in self.usual_path()
            if each.opcode == "conditional" or (each.opcode == "while" and each.trips is None)
        ]

    def copies(self, size):
        """The kernels on the usual path that only copy an array of this many elements or more."""

        def only_copies(kernel):
            inside = [each for name in kernel.called("calls") for each in self.computations[name]]
            return {each.opcode for each in inside or [kernel]} - NO_KERNEL == {"copy"}

        return [each for each in self.usual_path() if each.size >= size and only_copies(each)]

    def launches(self, name=None):
        """The kernels and library calls of one run. A loop of unknown length counts once."""
        total = 0
        for each in self.computations[name or self.entry]:
            if each.opcode in CONTROL_FLOW:
                inner = each.called("body", "to_apply") + each.branches
                total += (each.trips or 1) * max(map(self.launches, inner))
            else:
                total += each.opcode not in NO_KERNEL and not each.opcode.endswith("-done")
        return total


def _first_shape(text):
    return [int(size) for size in re.findall(r"\d+", re.search(r"\[(.*?)\]", text)[1])]


@functools.cache
def _device():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    return topology.devices[0]
