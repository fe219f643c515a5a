from torch import randn


def test_one_channel_of_a_dynamic_axis(agrees):
    def model(x):
        return x[:, 1:2] * x - x[:, 0:1], x.where(x[:, -2:-1] > 0, 0)

    examples = randn(2, 3, 4), randn(1, 2, 6), randn(3, 7, 1)
    agrees(model, *examples, fires="broadcast_as_the_example")
