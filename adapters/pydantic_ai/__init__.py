"""Bedrock, Vertex, Gemini and the other models of pydantic-ai, through its `direct` API.

They need the `pydantic-ai` extra. Only `model.py` can be imported without it.
"""
