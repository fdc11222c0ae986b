"""Notations that the CPU compiler does not produce on demand, as text in XLA's syntax."""

from pathlib import Path

import pytest

from rsdist.viz.explain import explain_text
from rsdist.viz.groups import stated_groups


def only_collective(shape="f32[8]{0}", groups="replica_groups={}"):
    (row,) = explain_text(f"""HloModule m, num_partitions=24

ENTRY %main (x: {shape}) -> {shape} {{
  %x = {shape} parameter(0)
  ROOT %y = {shape} all-to-all(%x), {groups}, dimensions={{0}}
}}
""")
    return row


def test_an_asynchronous_collective_counts_once():
    rows = explain_text(Path(__file__).with_name("asynchronous.hlo").read_text())
    assert [(row.operation, row.dtype, row.group_size, row.bytes) for row in rows] == [
        ("all_reduce", "float32", 4, 56),
        ("all_gather", "bfloat16", 2, 10),
        ("reduce_scatter", "float32", 4, 32),
        ("permute", "float32", 3, 32),
        ("all_to_all", "float32", 2, 32),
        ("ragged_all_to_all", "float32", 4, 32),
        ("send", "bfloat16", 2, 10),
        ("broadcast", "float32", 4, 32),
    ]


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{}", 24),
        ("{{0,1,2},{3,4,5}}", 3),
        ("{{0},{10,11}}", 2),
        ("[4,6]<=[24]", 6),
        ("[12,2]<=[2,3,4]T(2,1,0)", 2),
        ("mesh['a'=2,'b'=3,'c'=4] {'b'}", 3),
        ("mesh['a'=2,'b'=3,'c'=4] {'c','a'}", 8),
        ("mesh['a'=2,'b'=12], device_ids=([2,12]T(1,0)) {'b':(2)3,'a'}", 6),
        ("mesh['a'=2,'b'=2], device_ids=(0,2,1,3) {'b'}", 2),
        ("mesh[a=8,b=3] {a}", 8),
        ("mesh['x]=1, {y}'=8,'\"'=3] {'x]=1, {y}'}", 8),
    ],
)
def test_every_notation_of_groups(groups, size):
    assert only_collective(groups=f"replica_groups={groups}").group_size == size


@pytest.mark.parametrize(
    ("notation", "groups"),
    [
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=3] {'a'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['a'=2,'b'=2], device_ids=(0,3,1,2) {'b'}", [[0, 3], [1, 2]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
    ],
)
def test_the_members_of_groups(notation, groups):
    assert stated_groups(f"replica_groups={notation}") == groups


def test_what_cannot_be_read_is_not_guessed():
    with pytest.raises(ValueError, match="notation replica_groups=torus"):
        only_collective(groups="replica_groups=torus(2,12)")
    with pytest.raises(ValueError, match="cannot read"):
        explain_text("")


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [
        ("pred[3]{0}", "bool", 3),
        ("s4[3]{0:E(4)}", "int4", 2),
        ("u64[]", "uint64", 8),
        ("c128[2,3]{1,0}", "complex128", 96),
        ("f8e4m3fn[7]{0}", "float8_e4m3fn", 7),
        ("f16[<=8,0]{1,0}", "float16", 0),
        ("(f32[2]{0}, s8[3]{0}, /*index=2*/f32[])", "float32, int8", 15),
    ],
)
def test_dtypes_and_bytes(shape, dtype, size):
    row = only_collective(shape)
    assert (row.dtype, row.bytes) == (dtype, size)
