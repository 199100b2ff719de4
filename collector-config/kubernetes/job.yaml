# A batch agent with its sidecar. The Job is complete when `agent` exits; the sidecar is then stopped.
apiVersion: batch/v1
kind: Job
metadata:
  name: my-agent-job
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          restartPolicy: Always # a native sidecar: first to start, last to stop
          args:
            - --config=/etc/spanbrake/sidecar.yaml
            - --config=/etc/spanbrake/langfuse.yaml
            - --config=/etc/spanbrake/honeycomb.yaml
          envFrom:
            - secretRef: {name: spanbrake-backends}
          env:
            - {name: COLLECTOR_HEALTH_ENDPOINT, value: ":13133"} # probes come from the node
            - {name: GOMEMLIMIT, value: 300MiB}
          startupProbe:
            httpGet: {path: /, port: 13133}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /, port: 13133}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/spanbrake, readOnly: true}
            - {name: queue, mountPath: /var/lib/otelcol}
      containers:
        - name: agent
          image: my-agent:1.0.0
          env:
            - {name: OTEL_SERVICE_NAME, value: my-agent}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://127.0.0.1:4318"}
            # The sidecar alone sends to Langfuse, even if this container has Langfuse keys too.
            - {name: SPANBRAKE_DESTINATIONS, value: otlp}
            - {name: SPANBRAKE_HOME, value: /var/lib/spanbrake}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/spanbrake}
      volumes:
        - name: config
          configMap: {name: spanbrake-collector}
        # Outlives a restart of the Collector, but not the pod. Use a claim where that matters.
        - name: queue
          emptyDir: {sizeLimit: 2Gi}
        - name: home
          emptyDir: {sizeLimit: 1Gi}
