import numpy as np
import pytest
from numpy.testing import assert_allclose

from emvb.priors.supports import Covariances, Positive, Real, Simplex, UnitInterval
from tests.oracles import jacobian

SUPPORTS = [
    Real((2, 3)),
    Positive((2, 3)),
    UnitInterval((2, 3)),
    Simplex((4,)),
    Simplex((2, 3, 3)),
    *(
        Covariances((*shape, b, b), 2, 3)
        for *shape, b in [(2, 1, 3), (1, 1, 3), (2, 3, 1), (2, 1, 1)]
    ),
]


@pytest.fixture(params=SUPPORTS, ids=repr)
def support(request):
    return request.param


@pytest.fixture
def u(support):
    return 0.7 * np.random.default_rng(0).standard_normal(support.size)


def distinct(support, u):
    """The entries that a density on the support is with respect to."""
    values = support.constrain(u[None])[0]
    if isinstance(support, Covariances):
        return values[..., *np.tril_indices(support.b)].ravel()
    return (values[..., :-1] if isinstance(support, Simplex) else values).ravel()


def test_coordinates_and_public_shapes_round_trip(support, u):
    values = support.constrain(u[None])
    assert support.contains(values)
    assert_allclose(support.unconstrain(values)[0], u, atol=1e-12)
    assert support.publish(values).shape[1:] == support.public_shape
    assert_allclose(support.absorb(support.publish(values)), values)


def test_log_jacobian_and_its_gradient(support, u):
    def log_jacobian(u):
        return support.log_jacobian(support.constrain(u[None]))

    value, gradient = log_jacobian(u)
    assert_allclose(
        value, np.linalg.slogdet(jacobian(lambda u: distinct(support, u), u))[1], atol=1e-7
    )
    assert_allclose(gradient, jacobian(lambda u: log_jacobian(u)[0], u), atol=1e-7)


def test_pull_back_is_the_chain_rule(support, u):
    gradient = np.random.default_rng(1).standard_normal((1, *support.shape))
    gradient = gradient + gradient.mT if isinstance(support, Covariances) else gradient
    expected = jacobian(lambda u: (gradient * support.constrain(u[None])).sum(), u)
    assert_allclose(support.pull_back(support.constrain(u[None]), gradient)[0], expected, atol=1e-7)
