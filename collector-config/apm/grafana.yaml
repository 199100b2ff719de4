# Grafana Cloud. Needs APM_ENDPOINT (https://otlp-gateway-<zone>.grafana.net/otlp) and
# GRAFANA_OTLP_AUTH, the base64 of "<instance id>:<token>". Tempo keeps 2,048 bytes of a value.

processors:
  transform/apm_limits:
    trace_statements:
      - truncate_all(span.attributes, 2048)

exporters:
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT}
    headers:
      Authorization: Basic ${env:GRAFANA_OTLP_AUTH}
