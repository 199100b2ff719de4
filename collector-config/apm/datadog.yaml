# Datadog's OTLP intake. Needs DD_API_KEY; for another site, set APM_ENDPOINT to https://otlp.<site>.
# Datadog cuts values at 25,000 characters. The sidecar's 3 MB batches fit its request limit.

processors:
  transform/apm_limits:
    trace_statements:
      - truncate_all(span.attributes, 25000)

exporters:
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT:-https://otlp.datadoghq.com}
    headers:
      dd-api-key: ${env:DD_API_KEY}
      compute_stats: "true"
