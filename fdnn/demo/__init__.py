"""The Gradio demo."""

from .app import serve_demo

__all__ = ["serve_demo"]
