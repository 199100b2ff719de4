# Optional tail sampling for a worker: add --config gateway/sampling.yaml after gateway/worker.yaml.
#
# It keeps every run that failed, looped or cost KEEP_ABOVE_USD or more, and KEEP_PERCENT of the rest.
# The sampler holds spans in memory, and drops those that have waited for SAMPLING_WAIT. The spans
# that make a run worth keeping go round it, straight to the queues on disk, however late they come.
# It sees them only to decide on the others.

processors:
  transform/worth_keeping:
    error_mode: silent # a cost that is no number is not a high one
    trace_statements:
      - conditions:
          - span.status.code == STATUS_CODE_ERROR
          - span.attributes["spanbrake.failure.type"] != nil
          - span.attributes["spanbrake.loop.action"] != nil
          - span.attributes["spanbrake.run.outcome"] != nil and span.attributes["spanbrake.run.outcome"] != "completed"
          - span.attributes["spanbrake.run.cost_usd"] >= ${env:KEEP_ABOVE_USD:-1.0}
        statements:
          - set(span.attributes["spanbrake.sampling.keep"], true)
  filter/only_worth_keeping:
    trace_conditions:
      - span.attributes["spanbrake.sampling.keep"] != true
  filter/sent_already:
    trace_conditions:
      - span.attributes["spanbrake.sampling.keep"] == true
  tail_sampling:
    sampling_strategy: span-ingest # a run is let through as soon as it matches
    decision_wait: ${env:SAMPLING_WAIT:-10m}
    decision_wait_after_root_received: ${env:SAMPLING_WAIT_AFTER_ROOT:-30s}
    num_traces: 100000
    decision_cache:
      sampled_cache_size: 500000
    policies:
      - name: failed, looped or expensive
        type: boolean_attribute
        boolean_attribute:
          key: spanbrake.sampling.keep
          value: true
      - name: baseline
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:KEEP_PERCENT:-10}

service:
  pipelines:
    traces/in:
      processors: [memory_limiter, transform/worth_keeping, tail_sampling, filter/sent_already]
    traces/worth_keeping:
      receivers: [otlp]
      processors: [memory_limiter, transform/worth_keeping, filter/only_worth_keeping]
      exporters: [forward]
