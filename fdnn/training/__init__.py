"""Training: one trainer, and one task for each network. docs/training.md describes both."""
