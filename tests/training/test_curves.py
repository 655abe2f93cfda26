from specformer_jax.training.output.curves import draw_curves

METRICS = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0, "tokens_per_step": 1.5}]


def test_the_plot_has_the_loss_and_the_head_beside_lookup():
    loss, tokens = draw_curves("A run", METRICS, 1.25).axes
    assert loss.lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]
    assert [list(line.get_ydata()) for line in tokens.lines] == [[1.5], [1.25, 1.25]]


def test_with_no_validation_it_has_the_loss_alone():
    assert len(draw_curves("A run", METRICS[:1], None).axes) == 1
