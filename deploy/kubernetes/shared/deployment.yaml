apiVersion: apps/v1
kind: Deployment
metadata:
  name: unstall
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8485"
    spec:
      terminationGracePeriodSeconds: 620 # More than drain_delay and shutdown_grace together.
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: unstall
      containers:
        - name: unstall
          image: unstall
          envFrom:
            - configMapRef: {name: unstall}
          ports:
            - {name: http, containerPort: 8484}
            - {name: admin, containerPort: 8485}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            # Patient, since a restart ends every stream of the pod.
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits:
              memory: 2048Mi # See docs/deployment.md, under Memory.
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
