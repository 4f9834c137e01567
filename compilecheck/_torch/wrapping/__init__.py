"""Holds what the op wrappers need of torch's private API. Importing these modules loads no Dynamo."""
