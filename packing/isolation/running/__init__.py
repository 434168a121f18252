"""One call under a policy: the batch -> a row -> the layers -> the batch's shape."""
