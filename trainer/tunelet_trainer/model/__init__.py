"""The model as it is trained: how it is built without weights, filled block by block, and scored."""
