# Jaeger v2. It needs no key, states no size limits and takes no metrics, so those are discarded.

exporters:
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT:-http://jaeger:4318}
  nop:

service:
  pipelines:
    metrics:
      exporters: [nop]
