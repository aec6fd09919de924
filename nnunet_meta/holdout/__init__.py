"""Evaluation of trained models on cases that they did not train on: checks, predictions, scores and the result."""
