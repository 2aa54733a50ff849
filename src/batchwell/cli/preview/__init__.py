"""`batchwell preview`: one batch, drawn as the model sees it."""
