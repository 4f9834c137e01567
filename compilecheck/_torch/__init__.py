"""This is the only code that uses torch's private API or knows how its releases differ.

Nothing of Dynamo's is handed up: callers get plain data and their own Python objects.
"""
