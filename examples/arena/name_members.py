"""Name each member after its most extreme feature. Use the report to choose more specific names."""

import numpy as np

import manyways

# For each feature, the names of a low and a high value.
NAMES = {
    "distance": ("brawler", "sniper"),
    "hidden": ("show-off", "lurker"),
    "moving": ("camper", "runner"),
    "east": ("homebody", "invader"),
    "south": ("northerner", "southerner"),
}

family = manyways.load("runs/arena")
old_names = list(family.members)
values = np.array([[member.features[feature] for feature in NAMES] for member in family.members.values()])
z_scores = (values - values.mean(0)) / (values.std(0) + 1e-9)
scores = np.stack([-z_scores, z_scores], -1).reshape(len(old_names), -1)
names = np.ravel(list(NAMES.values())).tolist()
# Greedy assignment: take the best remaining (member, name) pair.
for _ in old_names:
    member_index, name_index = np.unravel_index(scores.argmax(), scores.shape)
    family.rename(old_names[member_index], names[name_index])
    scores[member_index] = -np.inf
    scores[:, name_index] = -np.inf
family.save()
print(*family.members)
