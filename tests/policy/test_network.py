import jax
import jax.numpy as jnp
import numpy as np
import pytest

from manyways.policy.network import Network, NetworkSettings


@pytest.fixture(params=[8, 64], ids=["batch-last", "batch-first"])
def network_case(request):
    rng = np.random.default_rng(0)
    network = Network(NetworkSettings(width=request.param), 4, 3, 2, rng)
    obs = rng.normal(size=(5, 4)).astype(np.float32)
    latent = rng.normal(size=(5, 3)).astype(np.float32)
    hidden = np.tanh(obs @ network.input_layer.weight)
    gated = [np.tanh(hidden @ layer.weight + layer.bias) for layer in network.gated_layers]
    mixed = hidden + sum(latent[:, [index]] * output for index, output in enumerate(gated))
    expected = np.tanh(mixed @ network.hidden_layer.weight) @ network.head.weight
    return network, jnp.asarray(obs), jnp.asarray(latent), expected


def test_multiplicative_network_follows_its_equation(network_case):
    network, obs, latent, expected = network_case
    np.testing.assert_allclose(network(obs, latent), expected, atol=1e-6)


def test_observations_and_latents_broadcast(network_case):
    network, obs, latent, expected = network_case
    all_pairs = network(obs[None], latent[:, None])
    np.testing.assert_allclose(all_pairs[np.arange(5), np.arange(5)], expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["multiplicative", "concatenation", "modulated"])
@pytest.mark.parametrize("depth", [1, 3])
def test_depth_is_the_number_of_hidden_layers(kind, depth):
    rng = np.random.default_rng(0)
    network = Network(NetworkSettings(kind=kind, width=8, depth=depth), 4, 3, 2, rng)
    obs = rng.normal(size=(5, 4)).astype(np.float32)
    hidden = np.tanh(obs @ network.input_layer.weight[:4])  # at the latent 0, all kinds are the same MLP
    later_layers = [network.hidden_layer, *network.extra_layers] if network.hidden_layer else []
    for layer in later_layers:
        hidden = np.tanh(hidden @ layer.weight)
    assert len(later_layers) == depth - 1
    outputs = jax.jit(Network.__call__)(network, obs, np.zeros((5, 3), np.float32))
    np.testing.assert_allclose(outputs, hidden @ network.head.weight, atol=1e-6)
