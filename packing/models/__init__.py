"""Loading checkpoints, building tiny random models, and leaving a model as it was found."""
