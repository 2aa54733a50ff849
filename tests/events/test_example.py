from examples import stereo_events


def test_the_stereo_example_keeps_left_right_and_disparity_aligned(tmp_path, capsys):
    assert stereo_events.main(stereo_events.write_sequence(tmp_path)) == 0
    assert capsys.readouterr().out.startswith("3 batches")
