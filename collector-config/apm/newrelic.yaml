# New Relic. Needs NEW_RELIC_LICENSE_KEY; for the EU, set APM_ENDPOINT to
# https://otlp.eu01.nr-data.net. It takes 4,095 characters in a value and 1 MB in a request.

processors:
  transform/apm_limits:
    trace_statements:
      - truncate_all(span.attributes, 4095)

exporters:
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT:-https://otlp.nr-data.net}
    headers:
      api-key: ${env:NEW_RELIC_LICENSE_KEY}
    sending_queue:
      batch:
        max_size: 950000
