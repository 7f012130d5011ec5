"""Metrics, metric models, the evaluator and reports. This file imports nothing, so that `report` stays light."""
