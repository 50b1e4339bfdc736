"""Initializing a new run's policy from a trained family."""

from dataclasses import replace

from manyways.core.errors import InputError
from manyways.policy.family import Family
from manyways.policy.policy import Policy, PolicySpec

# The PolicySpec fields that the weights depend on, each with its name in messages.
_FIXED_SPEC_FIELDS = {
    "history": "history",
    "squash": "learner",
    "latents": "latent space",
    "masked": "use of action masks",
}


def inherit_policy(start_family: Family, new_spec: PolicySpec) -> Policy:
    """Return the family's weights and normalizer under `new_spec`. Contexts keep the scale used in training."""
    policy = start_family.policy
    old_spec = policy.spec
    changed = [
        description
        for field, description in _FIXED_SPEC_FIELDS.items()
        if getattr(old_spec, field) != getattr(new_spec, field)
    ]
    changed += [f"network.{key}" for key, value in old_spec.network if getattr(new_spec.network, key) != value]
    if changed:
        raise InputError(f"A warm start keeps the weights, so it cannot change the {changed[0]}. Train a new family.")
    return policy.with_spec(replace(new_spec, contexts=old_spec.contexts))
