"""The experiments, which show what is wrong: with the batch, the logits, the loss or the gradients."""
