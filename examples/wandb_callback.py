"""A callback that evaluates the family, logs to Weights & Biases, and stops training once CartPole is solved.

pip install wandb
python examples/wandb_callback.py

The run is offline, so it needs no account and only writes to ./wandb. `wandb sync` uploads it later.
"""

import wandb

import manyways

EVALUATION_INTERVAL = 50_000  # steps
TARGET_RETURN = 190


def main() -> None:
    last_evaluation_step = 0

    def evaluate_and_log(update: manyways.TrainingUpdate) -> None:
        nonlocal last_evaluation_step
        steps = update.metrics["steps"]
        row = {f"train/{name}": value for name, value in update.metrics.items() if value is not None}
        if steps - last_evaluation_step >= EVALUATION_INTERVAL:
            last_evaluation_step = steps
            evaluation = manyways.evaluate(update.family, episodes=8, latents=8)
            row["eval/anchor_return"] = evaluation.anchor_return
            row["eval/mean_return"] = evaluation.mean_return
            if evaluation.mean_return >= TARGET_RETURN:
                update.stop()
        run.log(row, step=steps)

    with wandb.init(project="manyways", mode="offline") as run:
        family = manyways.train("cartpole", callback=evaluate_and_log)
        run.config.update(family.config)
        run.summary["members"] = list(family.members)


if __name__ == "__main__":
    main()
