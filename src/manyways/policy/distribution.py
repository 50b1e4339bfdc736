"""The distribution over raw actions: independent categorical choices and a diagonal Gaussian."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from manyways.core.action_layout import ActionLayout
from manyways.numerics.arrays import expand_leading_dims
from manyways.numerics.devices import is_cpu_backend

_ILLEGAL_LOGIT = -1e9  # finite, so that p log p is 0 and not NaN
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Uniform noise is clipped to this range, in which log(u) and log(-log(u)) are finite in float32.
_MIN_NOISE = 1e-20
_MAX_NOISE = 1 - 1e-7
_MAX_FULLY_SMOOTHED_OPTIONS = 6
_MAX_UNROLLED_TERMS = 8
# The variance of a uniform action u in [-1, 1], and that of atanh(u), which is its value before squashing.
_UNIFORM_VARIANCE = 1 / 3
_UNSQUASHED_UNIFORM_VARIANCE = math.pi**2 / 12


def get_noise_size(actions: ActionLayout) -> int:
    """Count the uniform numbers in a sample: one for each option (Gumbel-max), two for each Gaussian (Box-Muller)."""
    return len(actions.choices) * max(actions.choices, default=1) + 2 * actions.continuous


class Distribution(eqx.Module):
    logits: Float[Array, "*batch choices options"]  # padded to the choice with the most options
    log_probs: Float[Array, "*batch choices options"]  # not used in sampling, which keeps exported graphs small
    legal: Bool[Array, "*batch choices options"] | None  # None if every option is legal
    mean: Float[Array, "*batch continuous"]
    log_std: Float[Array, "*batch continuous"]
    squash: bool = eqx.field(static=True)  # apply tanh to Gaussian samples

    @classmethod
    def build(
        cls,
        actions: ActionLayout,
        logits: Float[Array, "*batch all_options"],
        mask: Bool[Array, "*batch all_options"] | None,
        mean: Float[Array, "*batch continuous"],
        log_std: Float[Array, "*batch continuous"],
        squash: bool,
    ) -> "Distribution":
        """Build from `logits` and a `mask` that concatenate the options of every choice."""
        option_counts = np.array(actions.choices, int)
        shape = (*logits.shape[:-1], len(option_counts), option_counts.max(initial=1))
        legal: Array | None
        if len(set(actions.choices)) > 1:
            is_option = np.arange(shape[-1]) < option_counts[:, None]
            columns = np.maximum(is_option.cumsum().reshape(is_option.shape) - 1, 0)
            logits = logits[..., columns]
            legal = jnp.broadcast_to(is_option, shape)
            if mask is not None:
                legal = legal & mask[..., columns]
        else:
            logits = logits.reshape(shape)
            legal = None if mask is None else mask.reshape(shape)
        if legal is not None:
            logits = jnp.where(legal, logits, _ILLEGAL_LOGIT)
        return cls(logits, jax.nn.log_softmax(logits), legal, mean, log_std, squash)

    def sample(
        self, noise: Float[Array, "*batch noise"]
    ) -> tuple[Float[Array, "*batch action"], Float[Array, "*batch"]]:
        """Return an action and its log-probability from uniform `noise`. The continuous part is reparameterized."""
        choice_count, option_count = self.logits.shape[-2:]
        gumbel_size = choice_count * option_count
        noise = jnp.clip(noise, _MIN_NOISE, _MAX_NOISE)
        gumbel = -jnp.log(-jnp.log(noise[..., :gumbel_size])).reshape(self.logits.shape)
        discrete = (self.logits + gumbel).argmax(-1).astype(jnp.float32)
        radius_noise, angle_noise = jnp.split(noise[..., gumbel_size:], 2, -1)
        standard_normal = jnp.sqrt(-2 * jnp.log(radius_noise)) * jnp.cos(2 * math.pi * angle_noise)
        continuous = self.mean + jnp.exp(self.log_std) * standard_normal
        log_prob = self._compute_log_prob(discrete, standard_normal)
        if self.squash:
            # log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which does not underflow.
            log_prob -= (2 * (math.log(2) - continuous - jax.nn.softplus(-2 * continuous))).sum(-1)
            continuous = jnp.tanh(continuous)
        return jnp.concatenate([discrete, continuous], -1), log_prob

    def mode(self) -> Float[Array, "*batch action"]:
        discrete = self.logits.argmax(-1).astype(jnp.float32)
        continuous = jnp.tanh(self.mean) if self.squash else self.mean
        return jnp.concatenate([discrete, continuous], -1)

    def log_prob(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        """Return the log-probability of `action`. The distribution must not be squashed."""
        discrete, continuous = jnp.split(action, [self.logits.shape[-2]], -1)
        return self._compute_log_prob(discrete, (continuous - self.mean) * jnp.exp(-self.log_std))

    def entropy(self) -> Float[Array, "*batch"]:
        """Return the entropy before squashing."""
        discrete_entropy = -(jnp.exp(self.log_probs) * self.log_probs).sum((-2, -1))
        return discrete_entropy + (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum(-1)

    def smoothed(self, amount: float) -> "Distribution":
        """Return the distribution with p' = (p + b) / (1 + A b) over the A legal options, and std' = std + amount.

        b = amount * min(1, 6 / A), so that the added mass does not dominate p when there are many options.
        """
        if not amount:
            return self
        legal_count = self.logits.shape[-1] if self.legal is None else self.legal.sum(-1, keepdims=True)
        added_mass = amount * jnp.minimum(1, _MAX_FULLY_SMOOTHED_OPTIONS / jnp.maximum(legal_count, 1))
        log_probs = jnp.log((jnp.exp(self.log_probs) + added_mass) / (1 + legal_count * added_mass))
        if self.legal is not None:
            log_probs = jnp.where(self.legal, log_probs, _ILLEGAL_LOGIT)
        log_std = jnp.log(jnp.exp(self.log_std) + amount)
        return Distribution(log_probs, log_probs, self.legal, self.mean, log_std, self.squash)

    def with_handicap(self, handicap: Float[Array, "*#batch"]) -> "Distribution":
        """Return a weaker distribution: this one at a `handicap` of 0, and about the random policy's at 1.

        With b = 1 - handicap, logits' = b logits, which keeps the ranking of the options, so a mistake is most often
        the next best option. mean' = b mean and std'^2 = b^2 std^2 + (1 - b^2) v, where v is the variance of a
        uniform action, so a correction keeps its direction but is weaker and less precise.
        """
        scale = (1 - handicap)[..., None]
        logits = scale[..., None] * self.logits
        if self.legal is not None:
            logits = jnp.where(self.legal, logits, _ILLEGAL_LOGIT)
        random_variance = _UNSQUASHED_UNIFORM_VARIANCE if self.squash else _UNIFORM_VARIANCE
        squared_scale = scale * scale
        variance = squared_scale * jnp.exp(2 * self.log_std) + (1 - squared_scale) * random_variance
        log_std = 0.5 * jnp.log(variance)
        return Distribution(logits, jax.nn.log_softmax(logits), self.legal, scale * self.mean, log_std, self.squash)

    def pairwise_kl(self) -> Float[Array, "latents latents states"]:
        """Return KL(p[i, s] || p[j, s]) for batch axes [latents, states]. The KL is invariant under squashing."""
        log_probs = self.log_probs.reshape(*self.mean.shape[:2], -1)
        discrete_kl = _sum_pairwise_terms(_compute_discrete_kl_terms, log_probs)
        gaussian_kl = _sum_pairwise_terms(_compute_gaussian_kl_terms, self.mean, self.log_std)
        return jnp.add(discrete_kl, gaussian_kl)

    def _compute_log_prob(
        self, discrete: Float[Array, "*batch choices"], standard_normal: Float[Array, "*batch continuous"]
    ) -> Float[Array, "*batch"]:
        options = expand_leading_dims(np.arange(self.logits.shape[-1], dtype=np.float32), self.logits)
        discrete_log_prob = jnp.where(options == discrete[..., None], self.log_probs, 0).sum((-2, -1))
        return discrete_log_prob - (0.5 * standard_normal**2 + self.log_std + _HALF_LOG_TWO_PI).sum(-1)


def _compute_discrete_kl_terms(
    log_p: Float[Array, "*#shape"], log_q: Float[Array, "*#shape"]
) -> Float[Array, "*shape"]:
    return jnp.exp(log_p) * (log_p - log_q)


def _compute_gaussian_kl_terms(
    mean_p: Float[Array, "*#shape"],
    log_std_p: Float[Array, "*#shape"],
    mean_q: Float[Array, "*#shape"],
    log_std_q: Float[Array, "*#shape"],
) -> Float[Array, "*shape"]:
    second_moment = jnp.exp(2 * log_std_p) + (mean_p - mean_q) ** 2
    return log_std_q - log_std_p + 0.5 * second_moment * jnp.exp(-2 * log_std_q) - 0.5


def _sum_pairwise_terms(
    compute_terms: Callable[..., Array], *parameters: Float[Array, "latents states terms"]
) -> Float[Array, "latents latents states"] | int:
    """Apply `compute_terms` to every pair along the first axis of `parameters`, and sum over the last axis."""

    def compute_pairs(arrays: list[Array]) -> Array:
        return compute_terms(*(array[:, None] for array in arrays), *(array[None] for array in arrays))

    term_count = parameters[0].shape[-1]
    # XLA's CPU backend reduces a short last axis slowly, so the sum is unrolled. An empty sum is the integer 0.
    if term_count <= _MAX_UNROLLED_TERMS and is_cpu_backend():
        return sum(compute_pairs([array[..., index] for array in parameters]) for index in range(term_count))
    return compute_pairs(list(parameters)).sum(-1)
