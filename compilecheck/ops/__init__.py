"""Defines the wrappers that make an external kernel a custom op. Importing them loads no Dynamo, typer or rich."""
