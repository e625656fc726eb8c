from jaxsparse.core.tables import table_lines


def test_cells_stay_text_and_are_aligned_as_they_are_shown():
    lines = table_lines(["path", "n", "note"], [["a\x1b", "10", ""], ["b", "7", "x"]], right=["n"])
    assert lines == ["path    n  note", r"a\x1b  10", "b       7  x"]


def test_a_long_name_gets_its_own_line_and_widens_nothing():
    lines = table_lines(["path", "n"], [["a" * 9, "1"], ["b", "2"]], widest_name=8)
    assert lines == ["path  n", "a" * 9, "      1", "b     2"]
