"""Pushes stored folders to the registries and Hub repositories of `output.publish`."""
