# Honeycomb. Needs HONEYCOMB_API_KEY; for the EU, set APM_ENDPOINT to https://api.eu1.honeycomb.io.
# Honeycomb takes 64 KB in a string, and 2,000 fields and 1 MB in an event.

processors:
  transform/apm_limits:
    trace_statements:
      - truncate_all(span.attributes, 64000)
      - limit(span.attributes, 1900, [])

exporters:
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT:-https://api.honeycomb.io}
    headers:
      x-honeycomb-team: ${env:HONEYCOMB_API_KEY}
