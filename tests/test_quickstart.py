from examples import quickstart


def test_the_fine_tuned_model_is_two_of_four_and_within_a_point_of_the_dense_one(capsys):
    accuracies = quickstart.main()
    assert accuracies["dense"] > 0.95
    assert accuracies["fine-tuned"] >= accuracies["dense"] - 0.01
    assert "3 of 3 weights satisfy the spec" in capsys.readouterr().out
