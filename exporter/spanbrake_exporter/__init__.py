"""A durable OpenTelemetry span exporter for OTLP backends, Langfuse and a local store."""
