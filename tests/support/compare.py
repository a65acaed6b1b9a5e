"""Whole models' results, compared element by element."""

from tridet.diagnostics.agreement import assert_agree, median_size


def losses_and_gradients(model, *inputs):
    """Distinct weights, so that a gradient sent through the wrong loss shows."""
    model.zero_grad()
    losses = model(*inputs)
    sum((1 + index / 4) * loss for index, loss in enumerate(losses.values())).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same_training(actual, expected, tolerance=2e-4, exact=None):
    """Given the `exact` results, in float64, a gradient may also be a few times as far off as the expected one is."""
    assert list(actual[0]) == list(expected[0])
    for name, loss in expected[0].items():
        assert_agree(actual[0][name], loss, tolerance / 20, name=name)
    assert actual[1].keys() == expected[1].keys()
    # Some gradients are zero in theory, such as that of a bias before a softmax, and hold only rounding.
    noise = 1e-6 * max(gradient.abs().max().item() for gradient in expected[1].values())
    for name, gradient in expected[1].items():
        rounding = noise if exact is None else noise + 4 * (gradient - exact[1][name]).abs().max().item()
        term_size = median_size(gradient.abs()) + rounding / tolerance
        assert_agree(actual[1][name], gradient, tolerance, lambda _, size=term_size: size, name)


def assert_same_detections(actual, expected, tolerance=1e-4):
    assert sum(len(image["boxes"]) for image in expected) > 0
    for detections, wanted in zip(actual, expected, strict=True):
        assert detections.keys() == wanted.keys()
        for key, values in wanted.items():
            assert detections[key].dtype == values.dtype
            assert_agree(detections[key], values, tolerance, name=key)
