"""Spans, the span processor, content, prices and metrics."""
