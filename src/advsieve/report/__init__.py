"""Results as tables, pages and W&B runs. Nothing here sees a model."""
