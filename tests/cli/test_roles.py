"""Routers, experts, ties, weight norm and quantized weights."""

from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import at_2_4, read_tensors, tensors_of, write_folder
from tests.storage.helpers import assert_same

OUT = Path("out")
TIED = ["model.embed_tokens.weight", "lm_head.weight"]


@pytest.mark.parametrize(
    ("options", "taken"),
    [("", ["w1"]), ("--where mlp", ["w1"]), ("--where mlp.gate", ["gate"])],
)
def test_a_router_is_taken_only_by_its_own_name(run, options, taken):
    tensors = tensors_of({"mlp.gate.weight": (2, 8), "mlp.experts.0.w1.weight": (4, 8)})
    write_folder(Path("in"), tensors)
    assert "(router" in run(f"prune in --pattern 2:4 -o out {options}").out
    assert_same(read_tensors(OUT), at_2_4(tensors, [n for n in tensors if taken[0] in n]))


@pytest.mark.parametrize(
    ("up", "down", "axis"), [((2, 8, 12), (2, 12, 4), 2), ((2, 8, 16), (2, 8, 8), 1)]
)
def test_the_shapes_of_fused_experts_give_their_axes(run, up, down, axis):
    tensors = tensors_of({"mlp.experts.gate_up_proj": up, "mlp.experts.down_proj": down})
    write_folder(Path("in"), tensors)
    run("prune in --pattern 2:4 -o out")
    assert_same(read_tensors(OUT), at_2_4(tensors, tensors, axis))


def test_each_fused_expert_is_ranked_alone(run):
    tensors = tensors_of({"mlp.experts.down_proj": (2, 4, 8)})
    tensors["mlp.experts.down_proj"][0] /= 100
    write_folder(Path("in"), tensors)
    run("prune in --pattern 50% -o out --where experts")
    assert np.count_nonzero(*read_tensors(OUT).values(), axis=(1, 2)).tolist() == [16, 16]


def test_a_guess_that_decides_is_told(run):
    write_folder(Path("in"), tensors_of({"q_proj.kernel": (8, 2, 4), "up.kernel": (8, 4)}))
    out = run("prune in --pattern 50% -o out").out
    assert "Taken for stack,in,out, a guess" in out
    assert "--layout): q_proj.kernel\n" in out
    assert "guess" not in run("prune in --pattern 50% -o b --layout q_proj=in,out,out").out


@pytest.mark.parametrize(
    ("options", "config", "taken"),
    [
        ("--embeddings", {}, TIED),
        ("--head", {"tie_word_embeddings": True}, TIED),
        ("--embeddings --exclude lm_head", {}, []),
        ("--embeddings", {"tie_word_embeddings": False}, TIED[:1]),
    ],
)
def test_a_tie_that_is_stored_twice_stays_one(run, options, config, taken):
    tensors = tensors_of({TIED[0]: (6, 8), "model.fc1.weight": (4, 8)})
    tensors[TIED[1]] = tensors[TIED[0]].copy()
    write_folder(Path("in"), tensors, config)
    out = run(f"prune in --pattern 2:4 -o out {options}").out
    assert_same(read_tensors(OUT), at_2_4(tensors, [*taken, "model.fc1.weight"]))
    assert ("tied" in out) == (len(taken) != 1)


@pytest.mark.parametrize(
    "names", [("weight_g", "weight_v"), [f"parametrizations.weight.original{i}" for i in (0, 1)]]
)
def test_weight_norm_keeps_its_gain(run, names):
    gain, direction = (f"encoder.conv.{name}" for name in names)
    tensors = tensors_of({gain: (6, 1, 1), direction: (6, 8, 3), "fc1.weight": (4, 4)})
    write_folder(Path("in"), tensors)
    assert f"direction, see --where): {direction}" in run("prune in --pattern 2:4 -o a").out
    run("prune in --pattern 2:4 -o out --where encoder")
    assert_same(read_tensors(OUT), at_2_4(tensors, [direction]))


def test_check_names_all_that_it_could_not_judge(run):
    tensors = {f"layers.{i}.qweight": np.ones((4, 8), np.int32) for i in range(6)}
    tensors |= {"layers.9.gate_up_proj_blocks": np.ones((2, 4, 8), np.uint8)}
    unjudged = [*tensors, "mixer.A_log", "stem.weight"]
    tensors |= tensors_of({"layers.0.scales": (2, 8), "mixer.A_log": (4, 4), "stem.weight": (4, 3)})
    tensors |= {"fc1.weight": np.zeros((4, 4), "f4"), "position_ids": np.arange(8)[None]}
    write_folder(Path("in"), tensors)
    out = run("check in --pattern 2:4").out
    assert all(name in out for name in unjudged)
    assert out.endswith("OK: 1 of 1 tensor at 2:4; 9 more could not be judged.\n")
    assert "never pruned" in run("check in --pattern 50% --where scales", status=2).err
