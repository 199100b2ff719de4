# Example alerts on spanbrake's metrics. Set the thresholds to suit your traffic.
# A counter's series is born at its first count, which increase() cannot see. Where one event
# is worth an alert, the `unless ... offset` half catches that first one.
groups:
  - name: spanbrake
    rules:
      - alert: AgentStopped
        expr: |
          sum by (deployment_environment_name, gen_ai_agent_name, spanbrake_run_outcome) (
            increase(spanbrake_runs_total{spanbrake_run_outcome=~"loop|budget|policy"}[10m]) > 0
            or (
              spanbrake_runs_total{spanbrake_run_outcome=~"loop|budget|policy"}
              unless spanbrake_runs_total offset 10m
            )
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.gen_ai_agent_name }} was stopped: {{ $labels.spanbrake_run_outcome }}"

      - alert: AgentRunsNotFinishing
        expr: |
          sum by (deployment_environment_name, gen_ai_agent_name) (
            increase(spanbrake_runs_total{spanbrake_run_outcome!~"completed|recovered|cancelled"}[30m])
          )
          / sum by (deployment_environment_name, gen_ai_agent_name) (increase(spanbrake_runs_total[30m]))
          > 0.2
          and sum by (deployment_environment_name, gen_ai_agent_name) (increase(spanbrake_runs_total[30m]))
          >= 10
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.gen_ai_agent_name }}'s runs do not finish"

      - alert: AgentSpendHigh
        expr: sum by (deployment_environment_name) (increase(spanbrake_cost_total[1h])) > 25
        labels:
          severity: critical
        annotations:
          summary: "Model calls cost ${{ $value | humanize }} in the last hour"

      - alert: ModelCallsFailing
        expr: |
          sum by (deployment_environment_name, gen_ai_request_model) (
            rate(gen_ai_client_operation_duration_seconds_count{error_type!~"|cancelled"}[10m])
          )
          / sum by (deployment_environment_name, gen_ai_request_model) (
            rate(gen_ai_client_operation_duration_seconds_count[10m])
          )
          > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.gen_ai_request_model }} fail"

      - alert: AgentSpansDropped
        expr: |
          sum by (deployment_environment_name, reason) (
            increase(spanbrake_exporter_dropped_total[10m]) > 0
            or (spanbrake_exporter_dropped_total unless spanbrake_exporter_dropped_total offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "Spans were dropped ({{ $labels.reason }}). Run `spanbrake doctor` beside the service."
