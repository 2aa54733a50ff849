from examples import keyed_tasks


def test_the_keyed_example_learns_both_tasks(tmp_path):
    accuracy = keyed_tasks.main(tmp_path)
    assert accuracy["scene"] > 0.9 and accuracy["outdoors"] > 0.9
