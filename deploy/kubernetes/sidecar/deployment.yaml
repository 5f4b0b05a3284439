# unstall beside one application. Copy the init container and OPENAI_BASE_URL into your own pod.
# For Anthropic's clients, set ANTHROPIC_BASE_URL to the same address without /v1.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8485"
    spec:
      terminationGracePeriodSeconds: 120 # The application's own time to stop, and then shutdown_grace.
      containers:
        - name: agent
          image: registry.example.com/your-agent:1.0
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8484/v1"}
      initContainers:
        - name: unstall
          image: registry.example.com/unstall:0.1.0 # Where you pushed your build of the Dockerfile.
          restartPolicy: Always # Starts before the application and stops after it. Needs Kubernetes 1.29.
          env:
            - {name: UNSTALL_UPSTREAM, value: "http://gateway:4000"}
            - {name: UNSTALL_HOST, value: "127.0.0.1"}
            - {name: UNSTALL_ADMIN_HOST, value: "0.0.0.0"}
            - {name: UNSTALL_ADMIN_PORT, value: "8485"}
            # By the time that it is told to stop, its only client has gone.
            - {name: UNSTALL_DRAIN_DELAY, value: "0"}
            - {name: UNSTALL_SHUTDOWN_GRACE, value: "5"}
            - {name: UNSTALL_MAX_HELD_TOTAL_BYTES, value: "96MB"}
          ports:
            - {name: admin, containerPort: 8485}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits:
              memory: 1024Mi # See docs/deployment.md, under Memory.
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
