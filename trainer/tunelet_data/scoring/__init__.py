"""Scoring generated answers: the prompts, the graders, and the comparison of two models."""
