"""Looking at checkpoints outside a training run. No Paddle, and nothing here writes."""
