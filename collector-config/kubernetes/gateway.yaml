# Routers and workers, for a Kafka cluster that you have. Services send to http://spanbrake-gateway:4318.
apiVersion: v1
kind: Service
metadata:
  name: spanbrake-gateway
spec:
  selector: {app: spanbrake-router}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: otlp-http, port: 4318}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spanbrake-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: spanbrake-router}
  template:
    metadata:
      labels: {app: spanbrake-router}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args:
            - --config=/etc/spanbrake/router.yaml
          envFrom:
            - secretRef: {name: spanbrake-gateway}
          env:
            - {name: COLLECTOR_HEALTH_ENDPOINT, value: ":13133"} # probes come from the node
            - {name: GOMEMLIMIT, value: 600MiB}
            - {name: COLLECTOR_GRPC_ENDPOINT, value: ":4317"}
            - {name: COLLECTOR_HTTP_ENDPOINT, value: ":4318"}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          readinessProbe:
            httpGet: {path: /, port: 13133}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /, port: 13133}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/spanbrake, readOnly: true}
      volumes:
        - name: config
          configMap: {name: spanbrake-collector}
---
apiVersion: v1
kind: Service
metadata:
  name: spanbrake-worker
spec:
  clusterIP: None
  selector: {app: spanbrake-worker}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spanbrake-worker
spec:
  serviceName: spanbrake-worker
  replicas: 2 # at most the topic's partitions
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: spanbrake-worker}
  template:
    metadata:
      labels: {app: spanbrake-worker}
    spec:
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
            - --config=/etc/spanbrake/worker.yaml
            # - --config=/etc/spanbrake/sampling.yaml
          envFrom:
            - secretRef: {name: spanbrake-backends}
            - secretRef: {name: spanbrake-gateway}
          env:
            - {name: COLLECTOR_HEALTH_ENDPOINT, value: ":13133"} # probes come from the node
            - {name: GOMEMLIMIT, value: 1200MiB}
            - name: WORKER_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          startupProbe:
            httpGet: {path: /, port: 13133}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /, port: 13133}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/spanbrake, readOnly: true}
            - {name: queue, mountPath: /var/lib/otelcol}
      containers:
        - name: serve
          image: spanbrake:0.1.0 # from compose/Dockerfile
          args: [serve, --port, "4319"]
          env:
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://127.0.0.1:4318"}
            - {name: SPANBRAKE_DESTINATIONS, value: otlp}
            - {name: SPANBRAKE_CAPTURE, value: "off"} # "all" lets content through to Langfuse
          # It listens on loopback, which the node's probes cannot reach.
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - from urllib.request import urlopen; urlopen("http://127.0.0.1:4319/healthz")
            initialDelaySeconds: 15
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/spanbrake}
      volumes:
        - name: config
          configMap: {name: spanbrake-collector}
  volumeClaimTemplates:
    - metadata: {name: queue}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
